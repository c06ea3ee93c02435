"""Acquisition functions, which map a posterior to the utility of evaluating each candidate."""

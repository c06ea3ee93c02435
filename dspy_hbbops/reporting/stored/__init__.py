"""Storing a report in the journal, and loading it with no program, data or LM."""

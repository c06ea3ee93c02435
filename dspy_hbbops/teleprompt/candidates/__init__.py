"""Generating candidates: demos, traces and instructions."""

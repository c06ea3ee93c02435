"""Recorded score tables, their replay, and comparisons with other optimizers."""

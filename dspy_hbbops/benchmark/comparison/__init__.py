"""`compare`: runs several optimizers on the same data."""

"""The live comparison of optimizers on a local model."""

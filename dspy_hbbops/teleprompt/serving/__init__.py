"""A program as an MLflow model: Python source that constructs it, and its JSON state. Nothing is pickled."""

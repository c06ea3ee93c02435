"""Maintainers' scripts and raw results. Run a script with `python -m benchmarks.NAME`."""

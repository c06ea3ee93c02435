"""`local_lm`, `BriefAdapter` and their inference engine."""

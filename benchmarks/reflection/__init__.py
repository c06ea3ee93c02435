"""Live measurements of rewrites, on tasks whose rules the original instruction omits."""

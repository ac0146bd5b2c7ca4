"""A table in one process: its rows, update rules and kernels."""

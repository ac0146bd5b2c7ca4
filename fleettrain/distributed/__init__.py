"""Roles and peers from the environment; collectives and long waits."""

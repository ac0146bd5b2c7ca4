"""Callbacks that write curves."""

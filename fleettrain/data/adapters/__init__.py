"""Readers for data as scripts hold it: arrays, datasets, loaders and streams."""

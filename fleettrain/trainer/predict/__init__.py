"""Prediction: the loop, and how its outputs become one result or one file."""

"""The loss and the metrics over all rows and ranks."""

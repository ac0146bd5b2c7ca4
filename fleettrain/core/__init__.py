"""What all parts share: the run's state, the fields of a batch, the loss, weights and seeds."""

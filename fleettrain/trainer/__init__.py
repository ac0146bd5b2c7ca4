"""The Trainer: a facade over the loops that fit, evaluate and predict."""

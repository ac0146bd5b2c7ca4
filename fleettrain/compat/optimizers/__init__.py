"""The insides of Paddle's optimizers."""

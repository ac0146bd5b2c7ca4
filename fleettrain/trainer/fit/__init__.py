"""Training: the loop, and what a call of `fit` sets up around it."""

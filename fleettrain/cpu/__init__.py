"""Making Paddle fast on a CPU."""

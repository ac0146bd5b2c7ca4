"""The workarounds and private Paddle names that only the static graph needs."""

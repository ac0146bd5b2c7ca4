"""A dynamic-graph step, composed of an exchange, updates and any sparse tables."""

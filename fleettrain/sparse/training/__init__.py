"""Tables as part of a model: look-ups, the optimizer's part, and saving."""

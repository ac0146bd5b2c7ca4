"""Writing a model that runs without fleettrain."""

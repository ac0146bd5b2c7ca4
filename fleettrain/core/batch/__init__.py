"""What each field of a batch is, and how the inputs reach `forward`."""

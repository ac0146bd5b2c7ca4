"""What saves and checkpoints hold, and how a run takes them back."""

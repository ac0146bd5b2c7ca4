"""From texts to token ids, labels and masked words."""

"""Models of clicks and recommendations."""

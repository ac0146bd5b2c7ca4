"""Convolutional networks with channels last: each activation is [rows, height, width, channels]."""

"""Choosing a schedule and its tiles, by rules about sizes and strides alone."""

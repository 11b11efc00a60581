"""Tiled inference: cutting an image, applying a function, and merging its results in bounded memory."""

"""im2col and col2im on a list of windows: those that `at` chooses, or a grid with `window_weights`."""

"""im2col and col2im on the CPU: `planning` chooses a schedule, and `kernels` emits it."""

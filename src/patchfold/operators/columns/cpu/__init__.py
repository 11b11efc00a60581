"""im2col and col2im on the CPU: `planning` chooses a schedule, and `kernels` emits it.

entry     one element of the columns
run       consecutive rounds of the innermost loops, moved as vectors
scratch   a thread's private buffer, sized to stay in L1 or L2; to *stage* data is to copy it there
totals    a tile's accumulators in scratch; a *halo* around them lets windows be added unclipped
pitch     a stride in scratch
phase     a position modulo the stride; scratch keeps each phase of a row contiguous
depth     a plane that is the innermost dimension, such as the channels in channels-last
"""

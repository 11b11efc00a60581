"""Size the groups of windows whose runs `FoldTiles` sums in registers."""

import math

from patchfold.codegen.cpu.readahead import PIECE_BYTES
from patchfold.operators.columns.cpu.kernels.fold_schedule import WindowGroup
from patchfold.operators.columns.cpu.planning.fold_strategy import Strategy
from patchfold.operators.columns.cpu.planning.tuning import round_up

# With fewer windows the loops around a group show, and with more the patches are read further out of order.
_LEAST_WINDOWS = 4
# Runs this short are so little work that a group takes twice as many.
_TINY_RUN_BYTES = 12


def plan(strategy: Strategy, run_loops: int) -> WindowGroup:
    """``run_loops`` is how many of the last loops make one run."""
    itemsize, counts = strategy.types.cols.itemsize, [strategy.count(loop) for loop in strategy.patch]
    run, axis = math.prod(counts[-run_loops:]), strategy.row_span.axis
    step = axis.stride * run // axis.kernel
    wanted = _LEAST_WINDOWS * (2 if run * itemsize <= _TINY_RUN_BYTES else 1)
    # Every group then starts on a whole vector of the totals.
    windows = round_up(wanted, strategy.lanes // math.gcd(strategy.lanes, step))
    parts = [math.prod(counts[loops:]) * itemsize for loops in range(len(counts) - run_loops + 1)]
    part = next((size for size in parts if size * windows <= PIECE_BYTES), parts[-1])
    return WindowGroup(windows, run, strategy.row_span.window // itemsize, step, parts.index(part), part)

"""From a checked call on listed windows to its launch."""

import functools
import math
from typing import Any

import numpy as np

from patchfold.core import dtypes, forking
from patchfold.core.dtypes import Array, DType
from patchfold.core.errors import GeometryError
from patchfold.core.geometry import resolve
from patchfold.core.protocols import Arguments, InOrder, Launch
from patchfold.core.view import HOST, ArraySignature, host_view
from patchfold.operators.columns import tables
from patchfold.operators.columns.arithmetic import shares, with_window_weights
from patchfold.operators.columns.chosen import problem as problems
from patchfold.operators.columns.chosen.options import cols_shape
from patchfold.operators.columns.chosen.problem import Problem, Signatures
from patchfold.operators.columns.chosen.reference import Reference
from patchfold.operators.columns.options import FoldOptions, UnfoldOptions, pad_bytes, with_fill
from patchfold.runtime import cache

_UNFOLDED = {"image": 0, "at": 1, "cols": 2}
_FOLDED = {"cols": 0, "weights": 1, "bias": 2, "at": 3, "window_weights": 4, "image": 5}
# Which elements a window reaches depends on these.
_PLACING = ("weights", "at", "window_weights")


def unfold(options: UnfoldOptions, backend: str, *signatures: ArraySignature) -> Launch:
    window, named = options.window, dict(zip(_UNFOLDED, signatures, strict=True))
    padding = pad_bytes(window.pad_mode, options.pad_value, named["image"].dtype)

    def lower(signatures: Signatures) -> list[Problem]:
        return [problems.lower(window, options.listed, signatures)._replace(pad_value=padding)]

    if 0 in named["cols"].shape:
        return InOrder([])
    if not lower(named)[0].channels.size:
        raise GeometryError("x has no channels, so append_ones has nothing to follow; drop it")
    return _prepared(lower, named, _UNFOLDED, backend)


def fold(options: FoldOptions, backend: str, *signatures: Any) -> Launch:
    named = {name: each for name, each in zip(_FOLDED, signatures, strict=True) if each}
    if 0 in options.shape:
        return InOrder([])
    weighted = "weights" in named or "window_weights" in named
    launch_for = functools.partial(_fold, options, backend, named, weighted)
    return tables.by_bias(options.arithmetic(named["cols"].dtype, weighted), named.get("bias"), launch_for)


def _fold(
    options: FoldOptions, backend: str, named: Signatures, weighted: bool, fractional_bias: bool
) -> Launch:
    arithmetic = options.arithmetic(named["cols"].dtype, weighted, fractional_bias)
    arithmetic = with_window_weights(
        arithmetic, named["window_weights"].dtype if "window_weights" in named else None
    )
    steps, placing = list[tables.Step](), {name: named[name] for name in _PLACING if name in named}
    reads_device = options.must_reach_all and any(each.device != HOST for each in placing.values())
    if reads_device and not dtypes.is_integer(options.dtype):
        # Reading them would make the host wait, so a mean of nothing shows as 0/0.
        options, reads_device = options._replace(fill=math.nan), False
    if options.must_reach_all:
        steps.append(functools.partial(_check_reached, options, arithmetic.accumulator, placing))
    named = {
        **named,
        **tables.for_kernels(options, arithmetic, named.get("weights"), named.get("bias"), steps),
    }
    arithmetic = with_fill(arithmetic, options.fill, options.dtype)

    def lower(signatures: Signatures) -> list[Problem]:
        return problems.folds(problems.lower(options.window, options.listed, signatures), arithmetic)

    constant = options.taper and (options.taper, options.window.kernel)
    return tables.after(steps, _prepared(lower, named, _FOLDED, backend, constant), reads_device)


def _prepared(
    lower: Any, signatures: Signatures, positions: Any, backend: str, constant: Any = None
) -> Launch:
    if backend == "reference":
        return InOrder.of([Reference(problem, positions) for problem in lower(signatures)])
    backends = forking.load("patchfold.operators.columns.chosen.backends")
    launch: Launch = (
        backends.on_cpu(lower, signatures, positions)
        if backend == "cpu"
        else backends.on_gpu(lower, signatures, positions, backend, constant)
    )
    return launch


def _check_reached(
    options: FoldOptions, accumulator: DType, placing: Signatures, addresses: list[int], arguments: Arguments
) -> None:
    values = {
        name: tables.values(_FOLDED[name], each, addresses, arguments) for name, each in placing.items()
    }
    check_reached(options, accumulator if accumulator.kind == "f" else np.dtype(np.float32), **values)


def check_reached(
    options: FoldOptions,
    accumulator: DType,
    weights: Array | None = None,
    at: Array | None = None,
    window_weights: Array | None = None,
) -> None:
    """For a call without ``fill``: add up, on the CPU, the divisor of each element of one plane."""
    window = options.window._replace(
        layout="patches", channels=False, channels_last=False, append_ones=False, pad_mode="constant"
    )
    batch, _, spatial = options.window.split(options.shape)
    differ = (
        options.listed
        or (at is not None and at.ndim > 2)
        or (window_weights is not None and window_weights.ndim > 1)
    )
    shape = (*batch, *spatial) if differ else spatial
    entries = (
        resolve(shape, *window).cols_shape
        if at is None
        else cols_shape(window, shape, at.shape[-2], options.listed)
    )
    weights, window_weights = (
        None if each is None else shares(each, options.reduce, accumulator)
        for each in (weights, window_weights)
    )
    arrays = (
        np.broadcast_to(np.float32(1), entries),
        weights,
        None,
        at,
        window_weights,
        (counts := np.empty(shape, accumulator)),
    )
    views = [None if each is None else host_view(each) for each in arrays]
    counting = FoldOptions(window, counts.dtype, shape, listed=options.listed)
    launch = _cached_fold(counting, "cpu", *(view and view.signature for view in views))
    workspace = np.empty(*launch.workspace) if launch.workspace else counts
    launch([*(view.address if view else 0 for view in views), workspace.ctypes.data], None)
    if not counts.all():
        first = tuple(map(int, np.unravel_index((counts == 0).argmax(), shape)))
        raise GeometryError(
            f"{counts.size - np.count_nonzero(counts)} elements, such as {first}, lie under no window, "
            f"or only under weights of 0 in {accumulator}; give their {options.reduce!r} a value, such as "
            "fill=0"
        )


_cached_fold = cache.memoized(fold)

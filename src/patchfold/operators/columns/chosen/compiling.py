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
from patchfold.devices import float_mode
from patchfold.operators.columns import tables
from patchfold.operators.columns.arithmetic import shares, taper, with_window_weights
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
_DOUBLE = np.dtype(np.float64)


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
    steps += range_checks(options, arithmetic.accumulator, placing)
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
    values = _values(placing, addresses, arguments)
    check_reached(options, accumulator if accumulator.kind == "f" else np.dtype(np.float32), **values)


def _values(placing: Signatures, addresses: list[int], arguments: Arguments) -> dict[str, Array]:
    return {name: tables.values(_FOLDED[name], each, addresses, arguments) for name, each in placing.items()}


def range_checks(options: FoldOptions, accumulator: DType, placing: Signatures) -> list[tables.Step]:
    """Tables on a GPU are not read. A sum without a fill is right to rounding, whatever its weights."""
    has_floats = any(not dtypes.is_integer(each.dtype) for each in placing.values())
    shows = options.reduce != "sum" or bool(options.fill)
    on_host = all(each.device == HOST for each in placing.values())
    if accumulator == np.float32 and has_floats and shows and on_host:
        return [functools.partial(_check_range, options, placing)]
    return []


@float_mode.standard
def _check_range(
    options: FoldOptions, placing: Signatures, addresses: list[int], arguments: Arguments
) -> None:
    """Refuses an element whose weights are not 0, but too small for float32: it would get a wrong value.

    A divisor loses digits below the least normal number, and gives NaN above the largest. A sum only asks
    whether a weight is 0.
    """
    factors = _values(placing, addresses, arguments)
    at, power = factors.pop("at", None), 2 if options.reduce == "wola" else 1
    if not options.taper and all(map(_is_moderate, factors.values())):
        return
    limits = np.finfo(np.float32)
    least = float(limits.smallest_subnormal if options.reduce == "sum" else limits.smallest_normal)
    if options.taper:
        factors["weights"] = taper(options.taper, options.window.kernel, _DOUBLE)
    with np.errstate(all="ignore"):
        finite = [np.abs(x[(x != 0) & np.isfinite(x)].astype(_DOUBLE)) for x in factors.values()]
        smallest, largest = [x.min(initial=np.inf) for x in finite], [x.max(initial=0) for x in finite]
        if options.reduce != "sum" and max(*largest, math.prod(largest) ** power) > float(limits.max):
            raise GeometryError(
                f"the weights are too large for float32, in which their {options.reduce!r} is taken; ask "
                "for a float64 result, or scale the weights down"
            )
        if min(*smallest, math.prod(smallest) ** power) >= least:
            return
        sizes = {name: _magnitudes(each, least) ** power for name, each in factors.items()}
    divisors = _divisors(options, _DOUBLE, at=at, **sizes)
    if (lost := (divisors > 0) & (divisors < least)).any():
        raise GeometryError(
            f"{_described(lost)} lie only under weights that are too small for float32, in which their "
            f"{options.reduce!r} is taken; ask for a float64 result, scale the weights up, or set the tiny "
            "ones to 0"
        )


def _is_moderate(weights: Array) -> bool:
    """Even the square of a product of two such weights is a normal float32."""
    return weights.size > 0 and float(weights.min()) >= 1e-9 and float(weights.max()) <= 1e9


def _magnitudes(weights: Array, least: float) -> Array:
    """A weight under ``least`` is spoilt before it is multiplied, so no other factor may make up for it."""
    sizes = np.abs(weights.astype(_DOUBLE))
    return np.where((sizes > 0) & (sizes < least), least**2 / 4, sizes)


def _described(elements: Array) -> str:
    first = tuple(map(int, np.unravel_index(elements.argmax(), elements.shape)))
    return f"{np.count_nonzero(elements)} element(s), such as {first},"


def check_reached(
    options: FoldOptions,
    accumulator: DType,
    weights: Array | None = None,
    at: Array | None = None,
    window_weights: Array | None = None,
) -> None:
    """For a call without ``fill``."""
    weights, window_weights = (
        None if each is None else shares(each, options.reduce, accumulator)
        for each in (weights, window_weights)
    )
    divisors = _divisors(options, accumulator, weights, at, window_weights)
    if not divisors.all():
        raise GeometryError(
            f"{_described(divisors == 0)} lie under no window, or only under weights of 0 in {accumulator}; "
            "give those elements a value, such as fill=0"
        )


def _divisors(
    options: FoldOptions,
    accumulator: DType,
    weights: Array | None = None,
    at: Array | None = None,
    window_weights: Array | None = None,
) -> Array:
    """Add up, on the CPU, the weights on each element of one plane."""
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
    return counts


_cached_fold = cache.memoized(fold)

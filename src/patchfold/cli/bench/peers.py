"""The same operations as other libraries spell them. Each returns a new contiguous result."""

import functools
import importlib
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from patchfold.cli.bench.rig import Rig, Unsuited
from patchfold.cli.bench.workloads import Workload
from patchfold.core.dtypes import Array

LIBRARIES = {
    "eager": "torch",
    "tensor-unfold": "torch",
    "numpy": "numpy",
    "compile": "torch",
    "jax": "jax",
    "clblast": "pyopencl",
}
# A peer that loops over the taps in Python, or traces each, takes minutes beyond this many.
_MOST_SLICES = 1024
# JAX has a stream of its own, so it is timed by the clock, over enough calls to hide one wait.
_JAX_CALLS = 10


class Peer(NamedTuple):
    call: Callable[[], Any]
    fetch: Callable[[Any], Array]
    seconds: Callable[[Callable[[], Any]], float]


def prepare(name: str, workload: Workload, direction: str, data: Array, rig: Rig) -> Peer:
    plain = workload.pad_mode == "constant" and (direction == "im2col" or workload.reduce == "sum")
    if not plain and LIBRARIES[name] != "torch":
        raise Unsuited("only zero padding and plain sums are spelled for it")
    if name == "clblast" and rig.backend == "opencl":
        call = importlib.import_module("patchfold.cli.bench.clblast").Call(workload, direction, data)
        return Peer(call, lambda array: array.get(), call.seconds)
    if name == "clblast" or rig.torch_device is None:
        raise Unsuited(f"it does not run beside {rig.backend} here")
    if LIBRARIES[name] == "torch":
        spelling = importlib.import_module("patchfold.cli.bench.torch_peers")
        tensors = importlib.import_module("patchfold.cli.bench.tensors")
        tensor = tensors.from_numpy(data).to(rig.torch_device)
        return Peer(spelling.prepare(name, workload, direction, tensor), tensors.to_numpy, rig.seconds)
    if name == "numpy":
        if rig.torch_device != "cpu":
            raise Unsuited("it has no GPU")
        operation = _numpy_unfold if direction == "im2col" else _numpy_fold
        return Peer(functools.partial(operation, workload, data), np.asarray, rig.seconds)
    return _jax(workload, direction, data, rig)


def _split_shape(w: Workload) -> list[int]:
    canonical = (w.shape[0], w.channels, *w.plan.windows, *w.kernel)
    return [canonical[axis] for axis in w.cols_order]


def _tap_slices(w: Workload) -> Iterator[tuple[tuple[int, ...], tuple[Any, ...]]]:
    """Each tap, and its windows as an index into the padded image."""
    for tap in np.ndindex(*w.kernel):
        steps = zip(tap, w.dilation, w.stride, w.plan.windows, strict=True)
        yield tap, w.index([slice(k * d, k * d + (n - 1) * s + 1, s) for k, d, s, n in steps])


def _numpy_windows(w: Workload, padded: Array) -> Array:
    """A view as (N, C, *windows, *taps)."""
    padded = np.moveaxis(padded, -1, 1) if w.channels_last else padded
    extents = [d * (k - 1) + 1 for k, d in zip(w.kernel, w.dilation, strict=True)]
    view = np.lib.stride_tricks.sliding_window_view(
        padded, extents, tuple(range(2, padded.ndim)), writeable=True
    )
    return view[tuple(slice(None, None, step) for step in (1, 1, *w.stride, *w.dilation))]


def _numpy_unfold(w: Workload, x: Array) -> Array:
    padded = np.pad(x, w.pads) if any(w.padding) else x
    return _numpy_windows(w, padded).transpose(w.cols_order).copy().reshape(w.plan.cols_shape)


def _numpy_fold(w: Workload, cols: Array) -> Array:
    padded = np.zeros([size + sum(pad) for size, pad in zip(w.shape, w.pads, strict=True)], cols.dtype)
    target = _numpy_windows(w, padded)
    source = cols.reshape(_split_shape(w)).transpose(np.argsort(w.cols_order))
    if math.prod(w.kernel) <= math.prod(w.plan.windows):
        indices = ((..., *tap) for tap in np.ndindex(*w.kernel))
    else:
        indices = ((slice(None), slice(None), *window) for window in np.ndindex(*w.plan.windows))
    for index in indices:
        target[index] += source[index]
    inside = [slice(pad, pad + size) for pad, size in zip(w.padding, w.spatial, strict=True)]
    return np.ascontiguousarray(padded[w.index(inside)])


def _jax(w: Workload, direction: str, data: Array, rig: Rig) -> Peer:
    """One slice for each tap, stacked; col2im is its transpose."""
    if math.prod(w.kernel) > _MOST_SLICES:
        raise Unsuited(f"it would trace more than {_MOST_SLICES} slices")
    jax, cols_shape = importlib.import_module("jax"), w.plan.cols_shape
    rank = len(w.kernel)
    # Stacked, the slices are (K, N, C, *windows) or (K, N, *windows, C).
    channel, windows = (2 + rank, range(2, 2 + rank)) if w.channels_last else (2, range(3, 3 + rank))
    entry = (0, channel) if w.channels_last else (channel, 0)
    order = (1, *entry, *windows) if w.layout == "columns" else (1, *windows, *entry)

    def unfold(x: Any) -> Any:
        padded = jax.numpy.pad(x, w.pads)
        slices = []
        for _, index in _tap_slices(w):
            bounds = [part.indices(size) for part, size in zip(index, padded.shape, strict=True)]
            slices.append(jax.lax.slice(padded, *zip(*bounds, strict=True)))
        return jax.numpy.stack(slices).transpose(order).reshape(cols_shape)

    def fold(cols: Any) -> Any:
        return jax.linear_transpose(unfold, jax.ShapeDtypeStruct(w.shape, data.dtype))(cols)[0]

    placed = jax.device_put(data, jax.devices(rig.torch_device)[0])
    call = functools.partial(jax.jit(unfold if direction == "im2col" else fold), placed)
    return Peer(
        call, np.asarray, functools.partial(_jax_seconds, 1 if rig.torch_device == "cpu" else _JAX_CALLS)
    )


def _jax_seconds(calls: int, call: Callable[[], Any]) -> float:
    call().block_until_ready()
    start = time.perf_counter()
    for _ in range(calls):
        result = call()
    result.block_until_ready()
    return (time.perf_counter() - start) / calls

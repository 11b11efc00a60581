"""A Dask array each of whose blocks is a function of a few ranges of other arrays."""

import bisect
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array
from dask.base import tokenize
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph

from patchfold.arrays.numpy import check_unmasked
from patchfold.core.dtypes import DType
from patchfold.core.window import Shape

# The ranges along each axis of a source; they arrive joined, in this order.
Needs: TypeAlias = Sequence[Sequence[range]]


class Block(NamedTuple):
    index: Shape  # type: ignore[assignment]
    needs: Sequence[Needs]  # for each source, or for none
    detail: Any


def borders(chunks: Sequence[int]) -> list[int]:
    return [0, *itertools.accumulate(chunks)]


def between(marks: Iterable[int], count: int) -> list[range]:
    """``range(count)``, cut at the marks that fall inside it."""
    cuts = [0, *sorted({mark for mark in marks if 0 < mark < count}), count]
    return [range(*pair) for pair in itertools.pairwise(cuts)]


def lengths(groups: Iterable[range]) -> Shape:
    return tuple(map(len, groups))


def empty(like: Any, shape: Shape, dtype: DType) -> Any:
    return da.empty(shape, dtype=dtype, chunks=-1, meta=meta_from_array(like, len(shape), dtype))


class Tasks(NamedTuple):
    """A graph in which each block's key is the name and its index."""

    name: str
    graph: Any


def gathered(
    label: str,
    source: Any,
    function: Callable[[Any, Any], Any],
    blocks: Iterable[Block],
    chunks: Sequence[Shape],
    dtype: DType,
) -> Any:
    """An array each of whose blocks is ``function(its detail, what it needs)``."""
    return array(tasks(label, [source], function, blocks), source, chunks, dtype)


def tasks(label: str, sources: Sequence[Any], function: Callable[..., Any], blocks: Iterable[Block]) -> Tasks:
    """Part of a chunk is cut by its own task, which runs where the chunk is, so only that part travels.

    The function, which may hold a model, is in the graph once.
    """
    blocks = list(blocks)
    token = tokenize(*sources, function, [(block.needs, block.detail) for block in blocks])
    name = f"{label}-{token}"
    layer: dict[Any, Any] = {f"function-{token}": function}
    cutters = [_Cutter(source, f"halo{at}-{token}", layer) for at, source in enumerate(sources)]
    for index, needs, detail in blocks:
        cuts = [cutter.keys(each) for cutter, each in zip(cutters, needs, strict=bool(needs))]
        run = functools.partial(_run, detail, [sizes for sizes, _ in cuts])
        layer[name, *index] = (run, f"function-{token}", *(key for _, keys in cuts for key in keys))
    return Tasks(name, HighLevelGraph.from_collections(name, layer, dependencies=sources))


def entry(whole: Tasks, position: int, indices: Iterable[tuple[Shape, Shape]]) -> Tasks:
    """One entry of blocks that are tuples. ``indices`` pairs each new index with the block's own."""
    name = f"entry{position}-{whole.name}"
    layer = {(name, *new): (operator.itemgetter(position), (whole.name, *old)) for new, old in indices}
    layers, dependencies = whole.graph.layers, whole.graph.dependencies
    return Tasks(name, HighLevelGraph({**layers, name: layer}, {**dependencies, name: {whole.name}}))


def array(blocks: Tasks, like: Any, chunks: Sequence[Shape], dtype: DType) -> Any:
    meta = meta_from_array(like, len(chunks), dtype)
    if not hasattr(like, "expr"):
        return da.Array(blocks.graph, blocks.name, tuple(chunks), meta=meta)
    # Under "array.query-planning" an array wraps an expression, and is made from a graph as after persisting.
    keys = [(blocks.name, *index) for index in np.ndindex(*map(len, chunks))]
    return like.__dask_postpersist__()[0](dict(blocks.graph), meta, tuple(chunks), keys, blocks.name)


class _Cutter:
    def __init__(self, source: Any, label: str, layer: dict[Any, Any]) -> None:
        self.chunks, self.label, self.layer = source.chunks, label, layer
        self.name = next(flatten(source.__dask_keys__()))[0]
        self.edges = [borders(axis) for axis in source.chunks]

    def keys(self, needs: Needs) -> tuple[list[Shape], list[Any]]:
        """The pieces' sizes along each axis, and their keys in row-major order."""
        pieces = [
            [piece for kept in ranges for piece in _pieces(marks, kept)]
            for marks, ranges in zip(self.edges, needs, strict=True)
        ]
        sizes = [lengths(part for _, part in axis) for axis in pieces]
        return sizes, [self._key(*zip(*each, strict=True)) for each in itertools.product(*pieces)]

    def _key(self, index: Shape, parts: Sequence[range]) -> Any:
        if all(len(part) == axis[chunk] for chunk, part, axis in zip(index, parts, self.chunks, strict=True)):
            return (self.name, *index)
        key = (self.label, *index, *(end for part in parts for end in (part.start, part.stop)))
        slices = tuple(slice(part.start, part.stop) for part in parts)
        self.layer[key] = (operator.itemgetter(slices), (self.name, *index))
        return key


def _pieces(edges: Sequence[int], kept: range) -> list[tuple[int, range]]:
    """The chunks that a range crosses, each with its part. An empty range still needs a piece."""
    crossed = range(bisect.bisect_right(edges, kept.start) - 1, bisect.bisect_left(edges, kept.stop))
    parts = [
        (chunk, range(max(kept.start - edges[chunk], 0), min(kept.stop, edges[chunk + 1]) - edges[chunk]))
        for chunk in (crossed if kept else ())
    ]
    return [(chunk, part) for chunk, part in parts if part] or [(0, range(0))]


def _run(detail: Any, sizes: Sequence[Sequence[Shape]], function: Callable[..., Any], *pieces: Any) -> Any:
    for piece in pieces:
        check_unmasked(piece, "a chunk")
    left = iter(pieces)
    return function(detail, *(_joined(each, left) for each in sizes))


def _joined(sizes: Sequence[Shape], pieces: Iterator[Any]) -> Any:
    places = list(
        itertools.product(*([slice(*pair) for pair in itertools.pairwise(borders(axis))] for axis in sizes))
    )
    first = next(pieces)
    if len(places) == 1:
        return first
    first = np.asarray(first) if isinstance(first, np.ndarray) else first
    joined = np.empty_like(first, order="C", shape=tuple(map(sum, sizes)))
    for place, piece in zip(places, itertools.chain([first], pieces), strict=False):
        joined[place] = piece
    return joined

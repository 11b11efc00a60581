"""What the function returns: one result or several, their grids, and the cores of their tiles."""

import functools
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from patchfold.composite.tiling import detour, placing, scaling
from patchfold.composite.tiling.grid import Box, Grid, Layout, Line
from patchfold.composite.tiling.job import Job
from patchfold.composite.tiling.pieces import Place
from patchfold.composite.tiling.structure import Structure, only_fit
from patchfold.core import dtypes
from patchfold.core.dtypes import DType
from patchfold.core.errors import BackendError, DTypeError, GeometryError
from patchfold.core.protocols import Argument
from patchfold.core.view import HOST, View, repeated, sliced
from patchfold.core.window import Shape
from patchfold.runtime.arguments import argument

_NAME = "the result of fn"
_SHAPES_OF_FN = "one array of tiles, or a flat tuple or dict of them"


class Returned(NamedTuple):
    """From one call."""

    structure: Structure
    arrays: list[Argument]
    given: Shape  # the shape of the stack of tiles, for messages

    @property
    def shapes(self) -> list[Shape]:
        return [array.view.shape for array in self.arrays]


class Result(NamedTuple):
    # The cores, scaled, over the elements of the region. Under "grid" each tile is one element.
    grid: Grid
    layout: Layout
    scale: tuple[Fraction, ...]  # empty under "grid"
    channels_last: bool  # where a channel axis lies, if it has one or gains one
    dtype: DType
    tile: Shape  # the shape of one as it is returned
    kept: tuple[range, ...]  # its core
    reduce: str
    fill: float | None
    finish: Callable[[Any], Any] | None


class Results(NamedTuple):
    """What the first batch has told. A list is either the structure itself, or the tiles of one result."""

    structure: Structure
    each: tuple[Result, ...]

    def cores(self, returned: Returned, place: Place) -> list[Argument]:
        """For each result, its stack without the halo."""
        pairs = zip(self.each, self.stacks(returned, place), strict=True)
        return [_core(result, array, returned.given) for result, array in pairs]

    def stacks(self, returned: Returned, place: Place, source: str = "after") -> list[Argument]:
        if self.structure == returned.structure:
            return returned.arrays
        if self.structure.kind is None and returned.structure.kind is list:
            return [_stacked(returned, place)]
        if not self.structure.matches(returned.structure):
            raise GeometryError(
                f"fn returned {returned.structure} {source} {self.structure}; it must keep to one"
            )
        return self.structure.leaves(returned.structure.build(returned.arrays))


def read(value: Any, given: Shape, place: Place) -> Returned:
    """Tiles from a GPU are fetched for an image on the host."""
    structure = Structure.of(value)
    if structure.kind is None:
        return Returned(structure, [fetched(value, _NAME, place)], given)
    if not structure.keys:
        raise DTypeError(f"fn returned an empty {type(value).__name__}; it must return tiles")
    named = zip(structure.leaves(value), structure.names(_NAME), strict=True)
    return Returned(structure, [fetched(leaf, name, place) for leaf, name in named], given)


def fetched(leaf: Any, name: str, place: Place) -> Argument:
    if leaf is None or isinstance(leaf, tuple | dict):
        what = "None" if leaf is None else f"a {type(leaf).__name__}"
        raise DTypeError(
            f"{name} is {what}; return " + (_SHAPES_OF_FN if name.startswith(_NAME) else "one array")
        )
    if detour.needs_gradient(leaf):
        raise BackendError(
            f"{name} needs a gradient, and map_patches gives none; run the model under torch.no_grad(), "
            "inside fn if Dask's threads call it"
        )
    array = argument(detour.reachable(leaf), name)
    signature = array.view.signature
    dtypes.check_arithmetic(signature.dtype, name)
    if signature.device == place.device:
        return array
    if place.device != HOST:
        raise GeometryError(f"{name} is on {signature.device} for an image on {place.device}; keep it there")
    return argument(array.adapter.to_host(array.view), name)


def describe(job: Job, returned: Returned) -> Results:
    types = [dtypes.native(array.view.dtype) for array in returned.arrays]

    def as_results() -> Results:
        return described_by(job, returned.structure, returned.shapes, types, returned.given)

    def as_tiles() -> Results:
        shape, dtype = _stack_shape(returned), np.result_type(*types)
        return described_by(job, Structure(), [shape], [dtype], returned.given)

    if returned.structure.kind is not list:
        return as_results()
    return only_fit(
        [as_tiles, as_results] if len(types) == returned.given[0] else [as_results],
        f"fn was given {len(types)} tile(s) and returned a list of as many arrays, which could be those "
        "tiles or several results; stack tiles into one array, or return results as a tuple",
    )


def described_by(
    job: Job, structure: Structure, shapes: list[Shape], types: list[DType], given: Shape
) -> Results:
    reductions = structure.spread(job.reduce, "reduce", "auto", _NAME)
    fills = structure.spread(job.fill, "fill", None, _NAME)
    finishes = structure.spread(job.finish, "finish", None, _NAME)

    def scaled_by(scales: list[scaling.Scale]) -> Results:
        rows = zip(structure.names(""), shapes, types, scales, reductions, fills, finishes, strict=True)
        return Results(structure, tuple(_result(job, given, *row) for row in rows))

    readings = scaling.readings(job.scale, structure, len(job.halo))
    ambiguous = "scale could be one entry per axis or one per result; give each result a tuple of its own"
    return only_fit([functools.partial(scaled_by, each) for each in readings], ambiguous)


def _result(
    job: Job,
    given: Shape,
    key: str,
    shape: Shape,
    dtype: DType,
    scale: scaling.Scale,
    reduce: str,
    fill: float | None,
    finish: Any,
) -> Result:
    if fill is None and job.where is not None:
        raise GeometryError(f"where skips tiles, so the result{key} needs a fill too; add it to fill")
    if reduce == "grid":
        if shape[:1] != given[:1]:
            raise _wrong_shape(given, shape, f"its first axis must count the {given[0]} tile(s)", key)
        return Result(*_arranged(job, shape[1:]), (), False, dtype, shape[1:], (), reduce, fill, finish)
    rank = len(job.halo)
    channels = len(shape) == 2 + rank
    window = job.cores.window._replace(channels=channels, channels_last=channels and job.channels_last)
    try:
        if len(shape) not in (1 + rank, 2 + rank) or shape[0] != given[0]:
            raise GeometryError(
                f"it must return {given[0]} tile(s) of {rank} spatial axes, or pass reduce='grid' for a "
                "score or a vector per tile"
            )
        _, count, size = window.split(shape)
        lines, kept = scaling.crop(job.cores.lines, job.halo, size, scale)
    except GeometryError as error:
        raise _wrong_shape(given, shape, _misplaced_channels(job, shape) or str(error), key) from None
    if fill is None:
        placing.check_reached(lines, job.weights)
    if reduce == "auto":
        reduce = "nearest" if dtypes.is_integer(dtype) else "mean"
    if reduce in ("max", "min") and dtype.kind == "c":
        raise DTypeError(f"reduce={reduce!r} needs an order, and {dtype} has none; return real tiles")
    ratios = tuple(Fraction(new.kernel, old.kernel) for new, old in zip(lines, job.cores.lines, strict=True))
    whole, elements = Grid(window, job.cores.batch, count, lines), job.region.scaled(ratios)
    placed = _over(whole, elements), whole.layout(job.region.batch, elements)
    return Result(*placed, ratios, job.channels_last, dtype, shape[1:], kept, reduce, fill, finish)


def _arranged(job: Job, tile: Shape) -> tuple[Grid, Layout]:
    cores, region = job.cores, job.region
    lines = tuple(Line(count, 1, 1, 0, count, count - 1) for count in cores.counts)
    axes = range(len(cores.batch), len(cores.batch) + len(lines))
    box = (*region.batch, *region.owned, *map(range, tile))
    layout = Layout((*cores.batch, *cores.counts, *tile), box, len(cores.batch), axes)
    return _over(cores._replace(lines=lines), region.owned), layout


def _over(grid: Grid, elements: Box) -> Grid:
    """The tiles keep their numbers."""
    pairs = zip(grid.lines, elements, strict=True)
    return grid._replace(lines=tuple(line.part(part, range(line.tiles)) for line, part in pairs))


def _misplaced_channels(job: Job, shape: Shape) -> str | None:
    """The cause, if the result would be whole tiles or cores with its channels on the other side."""
    own, other = (shape[1:-1], shape[2:]) if job.channels_last else (shape[2:], shape[1:-1])
    fitting = job.cores.kernel, job.grids[0].kernel
    if other not in fitting or own in fitting:
        return None
    if job.channels_last:
        return "its channels come first, but the image's are last; move them last in fn"
    return "its channels come last; move them to axis 1 in fn, or for a grey image pass channels_last=True"


def _stack_shape(returned: Returned) -> Shape:
    if len(set(returned.shapes)) > 1:
        raise GeometryError(
            f"fn returned a list of tiles of shapes {sorted(set(returned.shapes))}; they must be equal"
        )
    return (len(returned.arrays), *returned.shapes[0])


def _stacked(returned: Returned, place: Place) -> Argument:
    dtype = np.result_type(*(each.view.dtype for each in returned.arrays))
    stack = place.empty(_stack_shape(returned), dtype)
    for slot, tile in enumerate(returned.arrays):
        place.copy(repeated(tile.view, 0, 1), sliced(stack, 0, range(slot, slot + 1)))
    return argument(stack.owner, _NAME)


def _core(result: Result, array: Argument, given: Shape) -> Argument:
    signature, expected = array.view.signature, (given[0], *result.tile)
    if signature.shape != expected:
        raise _wrong_shape(given, signature.shape, f"going by its first batch, it must return {expected}")
    if dtypes.native(signature.dtype) != result.dtype:
        raise DTypeError(f"fn returned {signature.dtype} after {result.dtype}; it must keep to one type")
    if not any(part.start for part in result.kept):
        return array
    view: View = sliced(array.view, result.grid.window.spatial_axes(len(expected)).start, *result.kept)
    return array._replace(view=view)


def _wrong_shape(given: Shape, returned: Shape, rule: str, key: str = "") -> GeometryError:
    return GeometryError(
        f"fn was given tiles of shape {given} and returned shape {returned}{key and f' as {key}'}; {rule}"
    )

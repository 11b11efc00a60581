"""The results' shapes and types without a real batch: from `meta`, or from a call on tiles of ones."""

from fractions import Fraction

from patchfold.composite.tiling import results, scaling
from patchfold.composite.tiling.applying import Applier
from patchfold.composite.tiling.job import Job
from patchfold.composite.tiling.pieces import Place
from patchfold.composite.tiling.results import Results, Returned
from patchfold.composite.tiling.structure import AmbiguityError
from patchfold.core import dtypes
from patchfold.core.errors import GeometryError
from patchfold.core.window import Shape


def probe(applier: Applier) -> Results:
    job = applier.job
    try:
        return results.describe(job, applier.on_ones(min(1, job.cores.total)))
    except AmbiguityError:  # A list of one tile can look like a list of one result; two cannot both.
        return results.describe(job, applier.on_ones(2))


def from_meta(job: Job) -> Results | None:
    if job.meta is None:
        return None
    structure, types = job.meta
    scales = scaling.readings(job.scale, structure, len(job.halo))[0]
    reductions = structure.spread(job.reduce, "reduce", "auto", "meta")
    shapes = [
        (1, *(each.shape[1:] if reduce == "grid" else _tile(job, each.shape, scale)))
        for each, scale, reduce in zip(types, scales, reductions, strict=True)
    ]
    try:
        return results.described_by(
            job, structure, shapes, [each.dtype for each in types], job.grids[0].stack_shape(1)
        )
    except GeometryError as error:
        raise GeometryError(f"going by meta, {error}") from None


def _tile(job: Job, shape: Shape, scale: scaling.Scale) -> Shape:
    """Dask's examples are often empty on every axis. Such an axis is as in the image's tiles, scaled."""
    cores, rank = job.cores, len(job.halo)
    sizes = [
        int(size * ratio) for size, ratio in zip(cores.kernel, scale or (Fraction(1),) * rank, strict=True)
    ]
    if shape == (0,):
        return cores.window.join((), cores.channels, sizes)
    if len(shape) not in (1 + rank, 2 + rank):
        return shape[1:]
    channels = len(shape) == 2 + rank
    window = cores.window._replace(channels=channels, channels_last=channels and job.channels_last)
    return tuple(
        given or usual for given, usual in zip(shape[1:], window.join((), cores.channels, sizes), strict=True)
    )


def confirmed(job: Job, expected: Results, returned: Returned, place: Place) -> Results:
    """The description of a first real batch, which may hold whole tiles where `meta` showed their cores."""
    views = [each.view for each in expected.stacks(returned, place, "where meta is")]
    types = [dtypes.native(view.dtype) for view in views]
    found = results.described_by(
        job, expected.structure, [view.shape for view in views], types, returned.given
    )
    for name, real, told in zip(expected.structure.names("meta"), found.each, expected.each, strict=True):
        if (real.layout, real.dtype) != (told.layout, told.dtype):
            raise GeometryError(
                f"fn returned {real.dtype} tiles of shape {real.tile}, but {name} shows {told.dtype} tiles "
                "of shape "
                f"{told.tile}; correct meta, or leave it out"
            )
    return found

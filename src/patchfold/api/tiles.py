"""`map_patches`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from patchfold import arrays
from patchfold.api import routing
from patchfold.core import forking, parsing
from patchfold.core.errors import BackendError, DTypeError
from patchfold.core.parsing import Ints, Padding


def map_patches(
    fn: Callable[..., Any],
    x: Any,
    kernel: Ints,
    *,
    stride: Ints | None = None,
    halo: Ints = 0,
    scale: Any = None,
    padding: Padding = "shift",
    pad_mode: str = "reflect",
    pad_value: Any = 0,
    channels_last: bool | None = None,
    channels: bool = True,
    reduce: Any = "auto",
    weights: Any = "hann",
    fill: Any = None,
    where: Any = None,
    coords: bool = False,
    finish: Any = None,
    region: Any = None,
    device: Any = None,
    meta: Any = None,
    batch_size: int | None = None,
    out: Any = None,
    progress: bool = False,
) -> Any:
    """Cut an image into tiles, run ``fn`` on them, and merge what it returns into one image.

    Memory follows the batch of tiles and one band of rows, not the image.

    Args:
        fn: From a stack of tiles, ``(B, C, *kernel)``, ``(B, *kernel, C)`` or ``(B, *kernel)`` as the image
            is laid out, to as many, or to a tuple or dict of such results. It may change the channels and the
            type.
        x: The image, as for `im2col`; anything with a shape, a dtype and slicing, such as a Zarr, HDF5 or
            netCDF array, which is read piece by piece into NumPy tiles; a Dask array; an xarray
            ``DataArray``; or a tuple or dict of images of one spatial shape.
        kernel: The size of a tile, halo included.
        stride: The step between tiles. By default three quarters of the kernel, or the core with a halo
            or ``reduce="grid"``.
        halo: So many elements on each side of a tile are only context. ``fn`` returns the whole tile, or the
            core that is left.
        scale: The result's size over the input's. Enlarging by whole factors needs none.
        padding: "shift" moves the last tile inward to end at the border, and pads only an axis shorter than
            the kernel; with a halo it pads the end instead. The paddings of `im2col` work too. The result
            never includes the padding.
        pad_value: For ``pad_mode="constant"``.
        channels_last: By default channels are first, except in a PIL image. An array that looks like a
            photograph must say.
        reduce: How overlapping tiles are merged: "mean", "nearest" (the tile of the greatest weight), "max"
            or "min". "auto" is "mean" for floats, and "nearest" for integers and bools. "grid" merges
            nothing, and lays results of any one shape out as ``(*batch, *tiles, *result)``.
        weights: "hann", "gaussian", an array of the kernel's shape, or None for equal weights.
        fill: The value of elements that no tile reaches, which are otherwise an error.
        where: A boolean array of the image's spatial shape; a tile whose core has nothing true is neither
            read nor run. Or a function from a stack of tiles to one bool for each. It needs ``fill``.
        coords: Call ``fn(tiles, starts)``. Each row of ``starts`` holds a tile's batch index and its first
            element, halo included.
        finish: A function of each finished piece of the result, such as an argmax over the channels. A piece
            has all the axes of the result. Only what it returns is stored.
        region: A slice of each spatial axis of the image, and optionally of each batch axis before them. Only
            that part is computed. It is returned, or written to that part of a whole-sized ``out``.
        device: Hand ``fn`` PyTorch tensors on this device. The image and the result stay where they are, and
            another thread reads and blends while ``fn`` runs.
        meta: An example of what ``fn`` returns, for any number of tiles, so that it is not called on a tile
            of ones to find out. That happens for a Dask array, and if no tile is to run.
        batch_size: The most tiles in one call of ``fn``; by default a few megabytes' worth.
        out: Write here instead of to a new array. It may be a Zarr, HDF5 or netCDF array. If the call is
            interrupted, the finished rows are in it. The exception then has a note with the ``region`` that
            remains, which is also its attribute ``remaining_region``.
        progress: Show a progress bar, through tqdm.

    Returns:
        ``out``, or a new array of the kind of ``x`` and of the type that ``fn`` returns; or several, in the
        structure that ``fn`` returns.
    """
    cutting = {"kernel": kernel, "stride": stride, "halo": halo, "scale": scale, "padding": padding}
    cutting |= {
        "pad_mode": pad_mode,
        "pad_value": pad_value,
        "channels_last": channels_last,
        "channels": channels,
    }
    running = {"where": where, "coords": coords, "region": region, "device": device, "batch_size": batch_size}
    merging = {"reduce": reduce, "weights": weights, "fill": fill, "finish": finish, "meta": meta}
    return routing.uncompiled(_map_patches)(fn, x, out, progress, **cutting, **running, **merging)


def _map_patches(fn: Any, x: Any, out: Any, progress: Any, **options: Any) -> Any:
    with forking.LOCK:  # These would double the time of `import patchfold`.
        from patchfold.composite.tiling import images, job, outputs, streaming
    given = job.Options(**options)
    if not callable(fn):
        raise DTypeError(
            f"fn is a {type(fn).__name__}; pass a function of a stack of tiles, and then the image"
        )
    structure, opened = images.open_all(x)
    parsed, progress = job.parse(fn, structure, opened, given), parsing.parse_flag(progress, "progress")
    if any(arrays.is_lazy(image.given) for image in opened):
        described, made = forking.load("patchfold.frameworks.dask").map_patches(parsed, opened, out, progress)
    else:
        outputs.check(out, opened)
        with _counting(parsed.total, progress) as count:
            described, made = streaming.run(parsed, opened, out, count)
    return outputs.returned(parsed, opened[0], described, made, out)


@contextlib.contextmanager
def _counting(total: int, progress: bool) -> Iterator[Callable[[int], Any]]:
    if not progress:
        yield lambda _: None
        return
    try:
        tqdm = forking.load("tqdm.auto").tqdm
    except ImportError as error:
        raise BackendError("progress=True needs tqdm; install patchfold with its [progress] extra") from error
    with tqdm(total=total, unit="tile") as bar:
        yield bar.update

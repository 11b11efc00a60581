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
    fn: Callable[[Any], Any],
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
        x: The image, as for `im2col`; a Zarr or HDF5 array, whose tiles are NumPy's; a Dask array; or a tuple
            or dict of images of one spatial shape.
        kernel: The size of a tile, halo included.
        stride: The step between tiles. By default three quarters of the kernel, or with a halo, the core.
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
            or "min". "auto" is "mean" for floats, and "nearest" for integers and bools.
        weights: "hann", "gaussian", an array of the kernel's shape, or None for equal weights.
        fill: The value of elements that no tile reaches, which are otherwise an error.
        batch_size: The most tiles in one call of ``fn``; by default a few megabytes' worth.
        out: Write here instead of to a new array. It may be a Zarr or HDF5 array.
        progress: Show a progress bar, through tqdm.

    Returns:
        ``out``, or a new array of the kind of ``x`` and of the type that ``fn`` returns; or several, in the
        structure that ``fn`` returns.
    """
    cutting = kernel, stride, halo, scale, padding, pad_mode, pad_value, channels_last, channels
    merging = {"reduce": reduce, "weights": weights, "fill": fill, "batch_size": batch_size}
    return routing.uncompiled(_map_patches)(fn, x, out, progress, *cutting, **merging)


def _map_patches(fn: Any, x: Any, out: Any, progress: Any, *cutting: Any, **merging: Any) -> Any:
    with forking.LOCK:  # These would double the time of `import patchfold`.
        from patchfold.composite.tiling import images, job, outputs, streaming
    given = job.Options(*cutting, **merging)
    if not callable(fn):
        raise DTypeError(
            f"fn is a {type(fn).__name__}; pass a function of a stack of tiles, and then the image"
        )
    structure, opened = images.open_all(x)
    parsed, progress = job.parse(fn, structure, opened, given), parsing.parse_flag(progress, "progress")
    if any(arrays.is_lazy(image.given) for image in opened):
        return forking.load("patchfold.frameworks.dask").map_patches(parsed, opened, out, progress)
    outputs.check(out, opened)
    with _counting(parsed.cores.total, progress) as count:
        return streaming.run(parsed, opened, out, count)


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

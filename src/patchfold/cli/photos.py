"""Reading a photograph as numbers from 0 to 1, and writing one back."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyvips

from patchfold.core.dtypes import Array
from patchfold.core.errors import PatchfoldError

# The colour models, in libvips's words, that are not grey or RGB already.
_CONVERTED = ("cmyk", "labq", "labs", "lab", "xyz")


class Photo(NamedTuple):
    colours: Array  # (height, width, 1 or 3), float32
    alpha: Array | None  # (height, width, 1)
    deep: bool  # it has more than 8 bits


def sample() -> Path:
    """Grace Hopper's portrait, a public-domain photograph by the US Navy."""
    import matplotlib

    return Path(matplotlib.get_data_path(), "sample_data", "grace_hopper.jpg")


def read(path: Path) -> Photo:
    pixels = _decoded(path)
    channels = pixels.shape[-1]
    if channels > 4:
        raise PatchfoldError(f"{path} has {channels} channels; save one or three of them as a file to pass")
    if not np.isfinite(pixels).all():
        raise PatchfoldError(f"{path} holds NaN or infinite pixels; replace them with numbers")
    colours, alpha = np.split(pixels, [3 if channels > 2 else 1], axis=-1)
    opaque = 1 if pixels.dtype.kind == "f" else np.iinfo(pixels.dtype).max
    deep = pixels.dtype != np.uint8
    return Photo(
        _stretched(colours) if deep else colours / np.float32(255),
        alpha / np.float32(opaque) if alpha.size else None,
        deep,
    )


def _decoded(path: Path) -> Array:
    """The upright (height, width, channels) pixels, at the file's own depth."""
    try:
        # Given a name, libvips would take square brackets in it for options.
        image = pyvips.Image.new_from_buffer(path.read_bytes(), "", fail_on="error")
        if (pages := image.get_n_pages()) > 1:
            raise PatchfoldError(f"{path} is a stack of {pages} images; save one of them as a file to pass")
        if image.interpretation in _CONVERTED:
            image = image.colourspace("srgb")
        image = image.autorot()
        pixels: Array = image.numpy().reshape(image.height, image.width, image.bands)
    except OSError as error:
        raise PatchfoldError(f"{path} cannot be read: {error.strerror}") from None
    except pyvips.Error as error:
        cause = error.detail.strip().rpartition("\n")[2].partition(": ")[2] or error.message
        raise PatchfoldError(f"{path} cannot be read: {cause}; pass a whole PNG, JPEG or TIFF") from None
    return pixels


def _stretched(colours: Array) -> Array:
    """Deep files rarely fill their type, as with 12-bit sensors, so their own extremes are full scale."""
    values = colours.astype(np.float64)
    scaled: Array = ((values - values.min()) / (np.ptp(values) or 1)).astype(np.float32)
    return scaled


def write_side_by_side(path: Path, panels: list[Array], like: Photo) -> None:
    pixels = np.hstack([panel if like.alpha is None else np.dstack([panel, like.alpha]) for panel in panels])
    dtype = np.uint16 if like.deep else np.uint8
    whole = np.rint(pixels.clip(0, 1) * np.iinfo(dtype).max).astype(dtype)
    path.write_bytes(pyvips.Image.new_from_array(whole, interpretation="auto").pngsave_buffer())

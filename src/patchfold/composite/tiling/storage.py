"""Arrays that are read and written by slices, as Zarr's, HDF5's, netCDF's and nibabel's are."""

import bisect
import itertools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from patchfold import arrays
from patchfold.arrays import numpy as plain
from patchfold.arrays.numpy import converted
from patchfold.composite.tiling.grid import Box
from patchfold.core import dtypes
from patchfold.core.dtypes import Array
from patchfold.core.errors import DTypeError, GeometryError
from patchfold.core.overlap import overlap
from patchfold.core.view import View, host_view, restrided

# A block is at least this large, since each access has a fixed cost of up to a millisecond.
_LEAST_BYTES = 4 * 2**20
# A block follows the array's chunks, so that each is decoded or encoded once, but only up to a size of which
# a small machine holds a few.
_MOST_BYTES = 2**30


def is_stored(array: Any) -> bool:
    if isinstance(array, np.ndarray | np.generic) or arrays.adapter_for(array) is not plain.ADAPTER:
        return False
    sliceable = hasattr(type(array), "__getitem__") and hasattr(array, "shape") and hasattr(array, "dtype")
    return sliceable and not plain.is_holder(array)


def check_writable(out: Any, name: str) -> None:
    """By Zarr's attribute, h5py's and xarray's."""
    if not hasattr(out, "__setitem__"):
        raise GeometryError(
            f"{name} is a {type(out).__name__}, which cannot be written; pass an array that can"
        )
    if getattr(out, "read_only", False) or getattr(getattr(out, "file", None), "mode", None) == "r":
        raise GeometryError(f"{name} is read-only; open it for writing")
    if _is_labelled(out) and (out.encoding or out.chunks is not None):
        raise GeometryError(
            f"{name} is xarray's view of a file or of a Dask array, and what is assigned to it is never "
            f"stored; pass the Zarr or HDF5 array itself, or {name}.values for a copy in memory"
        )


def _is_labelled(array: Any) -> bool:
    xarray = sys.modules.get("xarray")
    return xarray is not None and isinstance(array, xarray.DataArray | xarray.Variable)


def memory_of(array: Any) -> View | None:
    """Of a stored array that only wraps one of NumPy's."""
    wraps = _is_labelled(array) and not array.encoding and array.chunks is None
    return host_view(array.data) if wraps and isinstance(array.data, np.ndarray) else None


def is_same(out: Any, x: Any) -> bool:
    """Whether two handles are known to reach any of the same stored elements."""
    if isinstance(out, np.memmap) and isinstance(x, np.memmap):
        shared = out.filename and x.filename and out.mode != "c" and _identity(out) == _identity(x)
        return bool(shared) and overlap(_in_file(out), _in_file(x))
    return type(out) is type(x) and is_stored(x) and bool(_identity(out) == _identity(x))


def _identity(array: Any) -> Any:
    if isinstance(array, np.memmap):
        return Path(array.filename or "").resolve()
    if hasattr(array, "store_path"):  # Zarr's stores in memory compare by their contents, but print apart.
        root = getattr(array.store, "root", None)
        return Path(root, array.path).resolve() if isinstance(root, Path) else str(array.store_path)
    return getattr(array, "id", id(array))  # h5py's


def _in_file(array: Any) -> View:
    """A view whose address is its place in the file."""
    whole = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    view = host_view(array)
    return restrided(view, array.shape, array.strides, array.offset - whole.ctypes.data)


class Stored:
    """Its ``dtype`` is that of the values, which a file may hold as scaled integers."""

    def __init__(self, array: Any, name: str) -> None:
        self.array, self.name, self.shape = array, name, tuple(map(int, array.shape))
        self.ndim, self.dtype = len(self.shape), dtypes.native(np.dtype(array.dtype))
        if hasattr(array, "slope") or hasattr(array, "hdu"):  # nibabel's proxies and Astropy's sections
            self.dtype = dtypes.native(array[(slice(0, 1),) * self.ndim].dtype)
        elif hasattr(array, "set_auto_scale") and {"scale_factor", "add_offset", "_Unsigned"} & {
            *array.ncattrs()
        }:
            self.dtype = dtypes.native(array[(slice(0, 0),) * self.ndim].dtype)

    def __getitem__(self, index: tuple[slice, ...]) -> Array:
        values = converted(self.array[index], self.name)
        shape = tuple(len(range(size)[part]) for size, part in zip(self.shape, index, strict=True))
        if values.shape != shape or not np.can_cast(values.dtype, self.dtype):
            raise DTypeError(
                f"a slice of {self.name} came as {values.dtype} of shape {values.shape}, where its dtype and "
                "shape "
                f"promise {self.dtype} of shape {shape}; pass numpy.asarray({self.name})"
            )
        return values.astype(self.dtype, copy=False)

    def borders(self, axis: int, shards: bool = True) -> Sequence[int] | None:
        """Where each shard or chunk starts, if there are any."""
        chunks = _chunks(self.array, shards)
        if not chunks:
            return None
        if isinstance(sizes := chunks[axis], tuple):
            return [0, *itertools.accumulate(sizes[:-1])]
        return range(0, self.shape[axis], sizes)

    def blocks(self, axis: int, rows: range, row_bytes: int, least_rows: int = 1) -> list[int]:
        """The edges of the blocks in which these rows are best read or written."""
        borders = self.borders(axis)
        # In Fortran's order, as in NIfTI, any block of rows is spread over the whole file.
        is_spread = borders is None and str(getattr(self.array, "order", "")) == "F"
        least = -(-(_MOST_BYTES if is_spread else _LEAST_BYTES) // max(1, row_bytes))
        return edges(borders or rows, rows, least, max(least_rows, most_rows(row_bytes)))


def most_rows(row_bytes: int) -> int:
    return max(1, _MOST_BYTES // max(1, row_bytes))


def _chunks(array: Any, shards: bool) -> Any:
    if _is_labelled(array):
        preferred = array.encoding.get("preferred_chunks", {})
        return array.chunks or (preferred and [preferred.get(dim, 1) for dim in array.dims])
    if hasattr(array, "chunking"):  # netCDF4
        return None if (sizes := array.chunking()) == "contiguous" else sizes
    # Zarr's `shards` and `chunks` raise if the chunks are of unequal sizes.
    names = ("write_chunk_sizes", "shards") if shards else ("read_chunk_sizes", "write_chunk_sizes")
    return next(filter(None, (getattr(array, name, None) for name in (*names, "chunks"))), None)


def edges(borders: Sequence[int], whole: range, least: int = 1, most: int = sys.maxsize) -> list[int]:
    """Of blocks of ``whole`` that end at the first border after ``least`` indices, or else after ``most``."""
    cuts = [whole.start]
    while (start := cuts[-1]) < whole.stop:
        following = bisect.bisect_left(borders, start + least)
        cuts.append(min(*borders[following : following + 1], whole.stop, start + most))
    return cuts


def groups(stored: Sequence[Stored], batch: Box, band_bytes: int) -> tuple[list[range], ...]:
    """Along each batch axis, the images that share chunks, as far as a band of each fits in memory."""
    most, grouped = most_rows(band_bytes), list[list[range]]()
    for axis, images in reversed(list(enumerate(batch))):
        chunked = [set(borders) for each in stored if axis < each.ndim and (borders := each.borders(axis))]
        cuts = edges(sorted(set.intersection(*chunked)) if chunked else images, images, most=most)
        grouped.insert(0, [range(*pair) for pair in itertools.pairwise(cuts)])
        most //= max(map(len, grouped[0]), default=1)
    return tuple(grouped)

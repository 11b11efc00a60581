"""Arrays that are read and written by slices, as Zarr's and HDF5's are, in blocks of whole rows."""

import bisect
import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from patchfold.arrays.numpy import converted
from patchfold.composite.tiling import pieces
from patchfold.composite.tiling.grid import Grid, Line
from patchfold.core import dtypes
from patchfold.core.dtypes import Array
from patchfold.core.errors import GeometryError
from patchfold.core.overlap import overlap
from patchfold.core.padding import source_of
from patchfold.core.view import View, host_view, restrided, sliced
from patchfold.core.window import Shape

# A block is at least this large, since each access has a fixed cost of up to a millisecond.
_LEAST_BYTES = 4 * 2**20
# A block follows the array's chunks, so that each is decoded or encoded once, but only up to this size.
_MOST_BYTES = 256 * 2**20


def is_stored(array: Any) -> bool:
    in_memory = isinstance(array, np.ndarray | np.generic) or hasattr(array, "__dlpack__")
    sliceable = not in_memory and all(hasattr(array, name) for name in ("shape", "dtype", "__getitem__"))
    return sliceable and "chunks" in dir(array)  # Zarr's raises if they are of unequal sizes.


def check_writable(out: Any, name: str) -> None:
    """By Zarr's attribute, h5py's and xarray's."""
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


def _chunk_borders(array: Any, axis: int) -> Sequence[int]:
    """The first row of each chunk, or of each shard."""
    chunks = getattr(array, "write_chunk_sizes", None) or getattr(array, "shards", None) or array.chunks
    sizes = chunks[axis] if chunks else 1
    if isinstance(sizes, tuple):
        return [0, *itertools.accumulate(sizes[:-1])]
    return range(0, array.shape[axis], sizes)


class _Blocks:
    def __init__(self, array: Any, grid: Grid) -> None:
        self.array, self.grid, self.dtype = array, grid, dtypes.native(np.dtype(array.dtype))
        self.sizes = [line.size for line in grid.lines]
        # Of one image, this axis is the first spatial one.
        self.dim = int(grid.window.channels and not grid.window.channels_last)
        row_bytes = max(1, grid.channels * math.prod(self.sizes[1:]) * self.dtype.itemsize)
        borders, size = _chunk_borders(array, len(grid.batch) + self.dim), self.sizes[0]
        least, most = -(-_LEAST_BYTES // row_bytes), max(grid.lines[0].kernel, _MOST_BYTES // row_bytes)
        self.edges = [0]
        while (start := self.edges[-1]) < size:
            following = bisect.bisect_left(borders, start + least)
            self.edges.append(min(borders[following] if following < len(borders) else size, start + most))

    def block(self, number: int) -> range:
        return range(self.edges[number], self.edges[number + 1])

    def number(self, row: int) -> int:
        return bisect.bisect_right(self.edges, row) - 1

    def index(self, rows: range) -> tuple[slice, ...]:
        return (*[slice(None)] * self.dim, slice(rows.start, rows.stop))

    def buffer(self, rows: int) -> Array:
        return np.empty(self.grid.window.join((), self.grid.channels, (rows, *self.sizes[1:])), self.dtype)


class Reader(_Blocks):
    """A `cutting.Source`."""

    def __init__(self, array: Any, grid: Grid, pad_value: bytes, name: str) -> None:
        super().__init__(array, grid)
        self.pad_value, self.name = np.frombuffer(pad_value, self.dtype), name
        self.blocks: dict[tuple[Shape, int], Array] = {}
        self.latest: tuple[tuple[Shape, range], View] | None = None

    def rows(self, image: Shape, line: Line, tiles: range) -> tuple[View, Line, range]:
        cells = line.cells(tiles)
        if self.latest is None or self.latest[0] != (image, cells):
            self.latest = None
            band = host_view(self._band(image, cells))
            self.latest = (image, cells), pieces.channels_first(band, self.grid.window)
        return self.latest[1], line.part(cells, tiles), range(len(tiles))

    def _band(self, image: Shape, cells: range) -> Array:
        """These rows of the padded image."""
        sources = source_of(np.arange(cells.start, cells.stop), self.sizes[0], self.grid.window.pad_mode)
        numbers = np.searchsorted(self.edges, sources[sources >= 0], "right") - 1
        needed = {(image, number) for number in np.unique(numbers).tolist()}
        self.blocks = {key: block for key, block in self.blocks.items() if key in needed}
        band = self.buffer(len(cells))
        by_row = np.moveaxis(band, self.dim, 0)
        by_row[sources < 0] = self.pad_value
        for key in sorted(needed):
            rows = self.block(key[1])
            if key not in self.blocks:
                block = converted(self.array[(*image, *self.index(rows))], self.name)
                self.blocks[key] = np.moveaxis(block, self.dim, 0)
            here = np.flatnonzero((sources >= rows.start) & (sources < rows.stop))
            by_row[_as_slice(here)] = self.blocks[key][_as_slice(sources[here] - rows.start)]
        return band


def _as_slice(indices: Array) -> Any:
    """If they are consecutive, which NumPy copies faster."""
    return slice(indices[0], indices[-1] + 1) if (np.diff(indices) == 1).all() else indices


class Writer(_Blocks):
    """A `blending.Sink`."""

    pending: Array
    filled: tuple[Shape, range] | None = None  # the image and the rows that `pending` holds

    def whole(self, image: Shape) -> None:
        return None

    def filling(self, image: Shape, rows: range) -> Iterator[tuple[range, View]]:
        while rows:
            block = self.block(self.number(rows.start))
            if rows.start == block.start:
                self.pending = self.buffer(len(block))
            part, rows = rows[: block.stop - rows.start], rows[block.stop - rows.start :]
            within = range(part.start - block.start, part.stop - block.start)
            yield part, sliced(pieces.channels_first(host_view(self.pending), self.grid.window), 1, within)
            self.filled = image, range(block.start, part.stop)
            if part.stop == block.stop:
                self.flush()

    def flush(self) -> None:
        if self.filled is not None:
            (image, rows), self.filled = self.filled, None
            self.array[(*image, *self.index(rows))] = self.pending[self.index(range(len(rows)))]

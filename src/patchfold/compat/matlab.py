"""MATLAB's ``im2col`` and ``col2im``. Its column-major order is the row-major order of the transpose."""

import math
from typing import Any

import numpy as np

from patchfold.api.columns import im2col
from patchfold.compat.common import as_array, copy_of, empty_like, exactly, whole_floats_as_ints
from patchfold.core.errors import DTypeError, GeometryError, one_of

_BLOCK_TYPES = ("sliding", "distinct")
# Indexed images of these types count their colours from 0, and all others from 1.
_ZERO_BASED = ("bool", "uint8", "uint16")


def matlab_im2col(A: Any, *arguments: Any, block_type: str | None = None) -> Any:
    """Each block of a matrix as a column, in column-major order within and among blocks, as MATLAB gives.

    The forms are ``(A, [m, n])``, ``(A, [m, n], block_type)``, and either with ``"indexed"`` after ``A``.

    Args:
        A: A matrix. One axis counts as a row.
        block_type: "sliding", the default, takes every block that lies inside ``A``. "distinct" tiles ``A``,
            padded with 0, or with 1 if it is "indexed" and not of type bool, uint8 or uint16.

    Returns:
        ``(m·n, blocks)``, of the type of ``A``.
    """
    matrix = _matrix(A, "A")
    indexed, block_size, kind = _split(arguments if block_type is None else (*arguments, block_type))
    block = _size(block_size, "block_size")
    distinct = _is_distinct(kind)
    if 0 in (_tiles if distinct else _positions)(matrix.shape, block):
        return empty_like(matrix, (math.prod(block), 0))
    kernel = block[::-1]
    if not distinct:
        return im2col(matrix.T, kernel)
    one_based = indexed and not _is_zero_based(matrix.dtype)
    return im2col(matrix.T, kernel, stride=kernel, padding="cover", pad_value=int(one_based))


def matlab_col2im(B: Any, block_size: Any, image_size: Any, block_type: str = "sliding") -> Any:
    """Arrange columns as a matrix, in column-major order, as MATLAB does. Nothing is summed.

    Args:
        B: For "sliding", a row with one value per block. For "distinct", ``(m·n, blocks)``.
        block_size: ``[m, n]``.
        image_size: ``[mm, nn]``, the size of the matrix that `matlab_im2col` was given.
        block_type: "sliding" or "distinct".

    Returns:
        ``(mm-m+1, nn-n+1)`` for "sliding" and ``(mm, nn)`` for "distinct", of the type of ``B``.
    """
    cols = _matrix(B, "B")
    block, image = _size(block_size, "block_size"), _size(image_size, "image_size")
    return (_join_tiles if _is_distinct(block_type) else _reshape_row)(cols, block, image)


def _join_tiles(cols: Any, block: tuple[int, ...], image: tuple[int, ...]) -> Any:
    (height, width), (down, across) = block, _tiles(image, block)
    needed = (height * width, down * across)
    if tuple(cols.shape) != needed:
        raise GeometryError(
            f"B has shape {tuple(cols.shape)}, but 'distinct' with block_size={block} and "
            f"image_size={image} needs {needed}: a column for each of {down}×{across} blocks"
        )
    # Moved rather than summed by col2im, so that every bit survives, the sign of a zero too.
    tiles = cols.reshape((width, height, across, down)).swapaxes(0, 3)
    return copy_of(tiles.reshape((down * height, across * width))[: image[0], : image[1]])


def _reshape_row(values: Any, block: tuple[int, ...], image: tuple[int, ...]) -> Any:
    down, across = _positions(image, block)
    if math.prod(values.shape) != down * across:
        raise GeometryError(
            f"B has shape {tuple(values.shape)}, but 'sliding' with block_size={block} and "
            f"image_size={image} needs {(1, down * across)}: it only reshapes one value per block. Reduce "
            "each column first, or use patchfold.col2im to sum overlapping blocks"
        )
    if down * across == 0:
        return empty_like(values, (down, across))
    return copy_of(values.T.reshape((across, down)).T)


def _tiles(image: tuple[int, ...], block: tuple[int, ...]) -> list[int]:
    return [-(-size // extent) for size, extent in zip(image, block, strict=True)]


def _positions(image: tuple[int, ...], block: tuple[int, ...]) -> list[int]:
    return [max(0, size - extent + 1) for size, extent in zip(image, block, strict=True)]


def _matrix(value: Any, name: str) -> Any:
    array = as_array(value, name)
    if array.ndim > 2:
        raise GeometryError(
            f"{name} has shape {tuple(array.shape)}, and must be a matrix; pass one plane at a time, or use "
            "patchfold.im2col and patchfold.col2im, which take channels and batches"
        )
    return array if array.ndim == 2 else array.reshape((1, math.prod(array.shape)))


def _split(arguments: tuple[Any, ...]) -> tuple[bool, Any, Any]:
    """Whether the image is indexed, the block's size and the block type."""
    indexed = bool(arguments) and _abbreviates(arguments[0], "indexed")
    rest = arguments[1:] if indexed else arguments
    if len(rest) not in (1, 2) or isinstance(rest[0], str):
        raise DTypeError(
            f"the arguments after A are {arguments!r}; they must be an optional 'indexed', the block size "
            "[m, n] and an optional 'sliding' or 'distinct', in that order"
        )
    return indexed, rest[0], rest[1] if len(rest) == 2 else "sliding"


def _size(value: Any, name: str) -> tuple[int, ...]:
    """Two ints, which may come as MATLAB keeps them: as doubles, in a 1×2 matrix."""
    if isinstance(value, np.ndarray):
        value = value.ravel().tolist()
    return exactly(2, whole_floats_as_ints(value), name, "[rows, columns]")


def _abbreviates(value: Any, word: str) -> bool:
    return isinstance(value, str) and value != "" and word.startswith(value.lower())


def _is_distinct(block_type: Any) -> bool:
    if not any(_abbreviates(block_type, word) for word in _BLOCK_TYPES):
        raise GeometryError(f"block_type={block_type!r} is not known; use {one_of(_BLOCK_TYPES)}")
    return _abbreviates(block_type, "distinct")


def _is_zero_based(dtype: Any) -> bool:
    return getattr(dtype, "name", str(dtype).removeprefix("torch.")) in _ZERO_BASED

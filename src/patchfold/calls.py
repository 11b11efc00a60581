"""One call from arrays to result: view, check, allocate, launch. Nothing is written until all is checked."""

import functools
import math
import sys
from typing import Any, NamedTuple

from patchfold import arrays, recipes
from patchfold.arrays.numpy import is_picture
from patchfold.core import dtypes
from patchfold.core.dtypes import Array, DType
from patchfold.core.errors import GeometryError
from patchfold.core.geometry import Geometry, resolve
from patchfold.core.overlap import overlap
from patchfold.core.protocols import Adapter
from patchfold.core.view import HOST, View, host_array, host_view
from patchfold.devices import float_mode
from patchfold.operators.columns import arithmetic as numerics
from patchfold.operators.columns import coverage, tables
from patchfold.operators.columns.mismatch import fold_geometry
from patchfold.operators.columns.problem import Views

# The C library recycles smaller blocks, and takes larger ones from the system each time.
_FRESH_BYTES = 32 * 2**20


class Argument(NamedTuple):
    array: Any
    adapter: Adapter
    view: View


class Call(NamedTuple):
    """A checked call, which only remains to be run."""

    recipe: recipes.Recipe
    views: Views
    source: Argument
    target: View
    out: Argument | None
    tables: tuple[Argument, ...] = ()

    def run(self) -> Any:
        for launch in self.recipe.launches:
            launch(self.views)
        source, out = self.source, self.out
        for each in (source, *self.tables):
            each.adapter.finished(each.view, False)
        if out is None:
            return source.adapter.result(self.target, source.array)
        out.adapter.finished(out.view, True)
        return out.array


def im2col(x: Any, kernel: Any, spelled: tuple[Any, ...], pad_value: Any, out: Any, backend: Any) -> Any:
    """``spelled`` holds the arguments of `window.parse` that follow the kernel."""
    image = argument(x, "x")
    return unfold(resolve(image.view.shape, kernel, *spelled), image, pad_value, out, backend).run()


def col2im(cols: Any, shape: Any, kernel: Any, spelled: tuple[Any, ...], *how: Any) -> Any:
    """``how`` holds the arguments of `fold` that follow the columns."""
    source = argument(cols, "cols")
    return fold(fold_geometry(source.view.shape, shape, kernel, spelled), source, *how).run()


def argument(array: Any, name: str) -> Argument:
    if type(array) is Argument:
        return array
    adapter = arrays.adapter_for(array)
    return Argument(array, adapter, adapter.view(array, name))


def host_copy(values: Any, name: str) -> Array:
    """Any library's table of numbers, as a contiguous NumPy array in native byte order."""
    _, adapter, view = argument(values, name)
    dtypes.check_arithmetic(view.dtype, name)
    return adapter.to_host(view).astype(dtypes.native(view.dtype), order="C")


def unfold(geometry: Geometry, x: Argument, pad_value: Any, out: Any, backend: Any) -> Call:
    image = x.view
    if len(image.shape) == 3 and not geometry.channels_last and is_picture(x.array):
        raise GeometryError("x is a PIL image, whose colours are on the last axis; pass channels_last=True")
    target = None if out is None else destination(out)
    dtype = recipes.unfold_type(image.dtype, target and target.view.dtype)
    padding = pad_bytes(geometry.pad_mode, pad_value, dtype)
    cols = target.view if target else allocate(x, geometry.cols_shape, dtype)
    recipe = recipes.unfold(geometry, image.signature, cols.signature, padding, hashable(backend))
    if target:
        _check_apart(cols, x=image)
    return Call(recipe, Views(image, cols), x, cols, target)


def pad_bytes(pad_mode: str, pad_value: Any, dtype: DType) -> bytes:
    if pad_mode != "constant" or (type(pad_value) is int and pad_value == 0):
        return bytes(dtype.itemsize)
    return _encode_pad_value(pad_value, dtype)


@float_mode.standard
def _encode_pad_value(pad_value: Any, dtype: DType) -> bytes:
    return dtypes.encode_element(dtypes.parse_number(pad_value, "pad_value"), dtype, "pad_value")


def fold(
    geometry: Geometry,
    cols: Argument,
    reduce: Any = "sum",
    weights: Any = None,
    bias: Any = None,
    saturate: Any = False,
    dtype: Any = None,
    out: Any = None,
    accumulate: Any = False,
    algorithm: Any = "auto",
    backend: Any = None,
    fill: Any = None,
) -> Call:
    source = cols.view
    target = None if out is None else destination(out)
    offsets = None if bias is None else _bias(bias, geometry, source)
    types = functools.partial(
        recipes.fold_types,
        source.dtype,
        None if dtype is None else dtypes.parse_dtype(dtype),
        target and target.view.dtype,
        hashable(reduce),
        weights is not None,
    )
    flags = hashable(saturate), hashable(accumulate)
    result, arithmetic = types(False, *flags)
    if offsets is not None:
        tables.check_bias_type(offsets.view.dtype, result)
        if dtypes.is_integer(arithmetic.accumulator) and _is_fractional(offsets):
            result, arithmetic = types(True, *flags)
    factors = None if weights is None else _weights(weights, geometry, source, arithmetic.accumulator)
    table = factors and factors.view
    if fill is not None:
        arithmetic = recipes.with_fill(arithmetic, coverage.parse_fill(fill), result)
    elif arithmetic.reduce != "sum":
        given, values = None if isinstance(weights, str) else factors, None
        if given and (given.view.device == HOST or dtypes.is_integer(result)):
            values = given.adapter.to_host(given.view)
        elif given:  # Reading them would make the host wait, so a mean of nothing shows as 0/0.
            arithmetic = recipes.with_fill(arithmetic, math.nan, result)
        coverage.check_reached(geometry, arithmetic.reduce, values)
    image = target.view if target else allocate(cols, geometry.shape, result)
    if target:
        _check_apart(image, cols=source, weights=table, bias=offsets and offsets.view)
    views = Views(
        image,
        source,
        table and _as_operand(table, arithmetic.accumulator),
        offsets and _as_operand(offsets.view, arithmetic.accumulator),
    )
    weights_form = views.weights and views.weights.signature._replace(taper=isinstance(weights, str))
    signatures = weights_form, views.bias and views.bias.signature
    recipe = recipes.fold(
        geometry,
        image.signature,
        source.signature,
        arithmetic,
        *signatures,
        hashable(algorithm),
        hashable(backend),
    )
    return Call(recipe, views, cols, image, target, tuple(filter(None, (factors, offsets))))


def hashable(option: Any) -> Any:
    """An option as part of a cache key. A list is never valid here, and is refused under its own spelling."""
    return _Spelling(repr(option)) if type(option).__hash__ is None else option


class _Spelling(NamedTuple):
    text: str

    def __repr__(self) -> str:
        return self.text


def destination(out: Any) -> Argument:
    if isinstance(out, Argument):  # a part of a result that patchfold is filling
        return out
    adapter = arrays.adapter_for(out)
    view = adapter.view_for_writing(out)
    if not view.writable:
        raise GeometryError("out is read-only; pass a writable array, or none to get a new one")
    return Argument(out, adapter, view)


def allocate(source: Argument, shape: tuple[int, ...], dtype: DType) -> View:
    """New memory of the same kind as ``source``, on its device."""
    size = math.prod(count or 1 for count in shape) * dtype.itemsize
    try:
        if size <= sys.maxsize:
            view = source.adapter.empty(source.view, shape, dtype)
            fresh = size >= _FRESH_BYTES and view.device == HOST
            return view._replace(signature=view.signature._replace(fresh=True)) if fresh else view
    except MemoryError:
        pass
    raise recipes.cannot_allocate(shape, dtype, source.view.device)


def _check_apart(out: View, **inputs: View | None) -> None:
    for name, view in inputs.items():
        if view is not None and overlap(out, view):
            raise GeometryError(
                f"out overlaps {name}, which is read while out is written; pass a copy of one"
            )


def _table(values: Any, name: str, cols: View) -> Argument:
    table = argument(values, name)
    signature = table.view.signature
    dtypes.check_arithmetic(signature.dtype, name)
    if signature.device not in (HOST, cols.device):
        raise GeometryError(
            f"{name} is on {signature.device} but cols is on {cols.device}; keep it there or on the host"
        )
    return table


@float_mode.standard
def _weights(weights: Any, geometry: Geometry, cols: View, accumulator: DType) -> Argument:
    if isinstance(weights, str):
        return argument(numerics.taper(weights, geometry.kernel, accumulator), "weights")
    table = _table(weights, "weights", cols)
    tables.check_weights(table.view.shape, table.view.dtype, geometry.kernel)
    return table


def _bias(bias: Any, geometry: Geometry, cols: View) -> Argument:
    table = _table(bias, "bias", cols)
    tables.check_bias_shape(table.view.shape, geometry.channels)
    return table


def _is_fractional(bias: Argument) -> bool:
    """A float bias on integers decides the accumulator by its values, even if a GPU holds them."""
    return not (dtypes.is_integer(bias.view.dtype) or numerics.is_whole(bias.adapter.to_host(bias.view)))


@float_mode.standard
def _as_operand(view: View, accumulator: DType) -> View:
    """Kernels convert a table on a GPU as they read it; one on the host is converted here."""
    if view.device != HOST:
        return view
    return host_view(numerics.as_operand(host_array(view), accumulator))

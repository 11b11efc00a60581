"""What `local_attention` adds to its two operators: checks in its own arguments' names, and the bias."""

from typing import Any

from patchfold.core import dtypes, parsing
from patchfold.core.errors import DTypeError, GeometryError
from patchfold.core.view import HOST, ArrayType
from patchfold.core.window import Shape
from patchfold.runtime.arguments import argument, host_copy, shape_of


def check(key: Any, value: Any, kernel: Any, padding: Any, pad_mode: Any, channels_last: Any) -> None:
    """What the operators would take, but the caller cannot mean."""
    if isinstance(padding, str) and padding == "clamp" and pad_mode not in ("ignore", "constant"):
        raise GeometryError(
            f"pad_mode={pad_mode!r} would do nothing, since the default padding='clamp' moves every window "
            "into the image; pass padding='same' too"
        )
    # Logits broadcast, so the weighted sum would take a value that is larger than the key.
    of_key, of_value = (
        tuple(each.shape) if hasattr(each, "shape") else shape_of(each, "value") for each in (key, value)
    )
    if of_key == of_value:
        return
    axis = _channel_axis(of_key, kernel, channels_last)
    if (
        len(of_key) != len(of_value)
        or axis < 0
        or of_key[:axis] + of_key[axis + 1 :] != of_value[:axis] + of_value[axis + 1 :]
    ):
        raise GeometryError(
            f"key and value have shapes {of_key} and {of_value}; only their channels may differ"
        )


def find_fault(query: Any, key: Any, value: Any, kernel: Any, heads: Any, channels_last: Any) -> None:
    """After an operator has refused the call: raise again, if the cause has another name here."""
    parsing.parse_int(heads, "heads", heads, 1)
    for name, array in (("key", key), ("value", value)):
        if (own := getattr(array, "dtype", None)) != (first := getattr(query, "dtype", own)):
            raise DTypeError(f"{name} has type {own} but query has type {first}; convert one of them")
    shape = shape_of(value, "value")
    if (axis := _channel_axis(shape, kernel, channels_last)) >= 0 and shape[axis] % heads:
        raise GeometryError(f"heads={heads} must divide the {shape[axis]} channels of value")


def _channel_axis(shape: Shape, kernel: Any, channels_last: Any) -> int:
    """Negative if there is none."""
    rank = len(kernel) if parsing.is_sequence(kernel) else len(shape) - 2 if len(shape) > 2 else len(shape)
    return len(shape) - 1 if channels_last and len(shape) > rank else len(shape) - rank - 1


def check_bias(logits: Shape, bias: ArrayType) -> None:
    if dtypes.family(bias.dtype) != "float":
        raise DTypeError(
            f"bias has type {bias.dtype}, but is added to the logits; pass floats, with -inf to mask a tap"
        )
    pairs = zip(reversed(bias.shape), reversed(logits), strict=False)
    if len(bias.shape) > len(logits) or not all(own == full or own == 1 for own, full in pairs):
        raise GeometryError(
            f"bias has shape {bias.shape}, which does not broadcast to the logits' {tuple(logits)}. Those "
            "are (*batch, heads, K, *spatial), or (*batch, *spatial, heads, K) with channels_last"
        )


def biased(logits: Any, bias: Any) -> Any:
    """For arrays that hold values. The logits are overwritten."""
    own, given = argument(logits, "query"), argument(bias, "bias")
    check_bias(own.view.shape, ArrayType(given.view.shape, given.view.dtype))
    if own.adapter.namespace is None:
        raise DTypeError(
            f"a bias cannot be added to a {type(logits).__name__}; use NumPy, CuPy, PyTorch or JAX"
        )
    if given.view.device == HOST or given.adapter is not own.adapter:
        bias = own.adapter.from_host(host_copy(bias, "bias"), own.view)
    return own.adapter.namespace.add(logits, bias, out=logits, casting="unsafe")

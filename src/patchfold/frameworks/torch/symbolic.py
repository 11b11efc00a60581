"""`torch.fx.symbolic_trace`, whose proxies have no shape or type: each public function becomes one node."""

from collections.abc import Callable
from typing import Any

import patchfold
from patchfold.core.window import WindowOptions

_WINDOWS = WindowOptions._fields[1:]
_FOLDING = (
    "reduce",
    "weights",
    "bias",
    "saturate",
    "dtype",
    "out",
    "accumulate",
    "algorithm",
    "backend",
    "fill",
)
_LAYER = "channels_last", "workspace", "backend"


def im2col(x: Any, kernel: Any, spelled: tuple[Any, ...], *rest: Any) -> Any:
    return _node(patchfold.im2col, (x, kernel), (*_WINDOWS, "pad_value", "out", "backend"), *spelled, *rest)


def col2im(cols: Any, shape: Any, kernel: Any, spelled: tuple[Any, ...], *how: Any) -> Any:
    return _node(patchfold.col2im, (cols, shape, kernel), _WINDOWS + _FOLDING, *spelled, *how)


def conv(x: Any, weight: Any, bias: Any, *spelled: Any) -> Any:
    names = "stride", "padding", "dilation", "groups", "pad_mode", *_LAYER
    return _node(patchfold.conv, (x, weight, bias), names, *spelled)


def conv_transpose(x: Any, weight: Any, bias: Any, *spelled: Any) -> Any:
    names = "stride", "padding", "output_padding", "dilation", "groups", *_LAYER
    return _node(patchfold.conv_transpose, (x, weight, bias), names, *spelled)


def pack_weights(weight: Any, bias: Any, *rest: Any) -> Any:
    return _node(patchfold.pack_weights, (weight, bias), ("channels_last", "backend"), *rest)


def _node(function: Callable[..., Any], front: tuple[Any, ...], names: tuple[str, ...], *values: Any) -> Any:
    return front[0].tracer.create_proxy(
        "call_function", function, front, dict(zip(names, values, strict=True))
    )

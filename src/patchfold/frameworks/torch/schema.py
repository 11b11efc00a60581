"""An operator's options as the flat arguments of a PyTorch schema, and back."""

from collections.abc import Sequence
from typing import Any

from patchfold.arrays.torch import numpy_type, torch_type
from patchfold.core.operator import Arrays, Operator
from patchfold.core.window import WindowOptions

# Exported programs store it, so it may not change.
_WINDOW = (
    "int[] kernel, int[] stride, int[] padding, str? padding_name, int[] dilation, str layout, "
    "bool channels_last, bool channels, str pad_mode, bool flip, bool append_ones"
)
_LOADERS: dict[str, Any] = {"ScalarType": numpy_type, "int[]": tuple, "SymInt[]": tuple}


class Schema:
    """The inputs, the window and the other options; if it ``writes``, after the outs and their options."""

    def __init__(self, operator: Operator[Any], writes: bool) -> None:
        self.operator, self.name = operator, operator.name + "_into" * writes
        outs = [f"Tensor({chr(ord('a') + at)}!) {name}" for at, name in enumerate(operator.results)]
        inputs = [f"Tensor{'?' * (name in operator.optional)} {name}" for name in operator.inputs]
        parts = [*outs, operator.out_schema] * writes + [*inputs, _WINDOW, operator.schema]
        arguments = ", ".join(filter(None, parts))
        self.text = f"{self.name}({arguments}) -> ({'' if writes else ', '.join(['Tensor'] * len(outs))})"
        self._fields = [argument.partition("=")[0].split() for argument in arguments.split(", ")]
        self._names = [name for _, name in self._fields]
        self._loaders = [(name, _LOADERS[kind]) for kind, name in self._fields if kind in _LOADERS]
        self._outs = operator.results * writes

    def flatten(self, options: Any, inputs: Arrays, outs: Arrays = ()) -> list[Any]:
        named = options._asdict() | options.window._asdict()
        named |= zip((*self.operator.inputs, *self._outs), (*inputs, *outs), strict=True)
        named["padding_name"] = name = named["padding"] if isinstance(named["padding"], str) else None
        named["padding"] = [] if name else [side for pair in named["padding"] for side in pair]
        return [_stored(kind, named[field]) for kind, field in self._fields]

    def unflatten(self, values: Sequence[Any]) -> tuple[Any, Arrays, Arrays]:
        """The options, inputs and outs. The dispatcher drops final arguments at their defaults."""
        named = dict(zip(self._names, values, strict=False))
        named |= {name: load(named[name]) for name, load in self._loaders if name in named}
        inputs, outs = ([named.pop(name) for name in names] for names in (self.operator.inputs, self._outs))
        sides = named["padding"]
        named["padding"] = named.pop("padding_name") or tuple(zip(sides[::2], sides[1::2], strict=True))
        window = WindowOptions(*map(named.pop, WindowOptions._fields))
        return self.operator.options(window, **named), inputs, outs


def _stored(kind: str, value: Any) -> Any:
    if kind == "ScalarType":
        return torch_type(value)
    beyond_ints = kind.startswith("Scalar") and isinstance(value, int) and not -(2**63) <= value < 2**64
    return float(value) if beyond_ints else value

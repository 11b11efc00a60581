"""Plans: a validated geometry that can be kept, printed and applied."""

import functools
import math
from dataclasses import dataclass
from typing import Any, cast

from patchfold.api import routing
from patchfold.core import dtypes
from patchfold.core.errors import GeometryError
from patchfold.core.geometry import Geometry, resolve
from patchfold.core.parsing import Ints, Padding, Pairs
from patchfold.operators.columns.definition import COL2IM, IM2COL
from patchfold.operators.columns.mismatch import mismatch
from patchfold.operators.columns.options import FoldOptions, UnfoldOptions
from patchfold.runtime import calls
from patchfold.runtime.arguments import argument, is_out_of_reach, shape_of


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """`im2col` and `col2im` for one image shape and one set of options. Make one with `plan`."""

    _geometry: Geometry
    _cols_shape: tuple[int, ...]  # Every `col2im` checks it, and the geometry works it out anew each time.
    _pad_value: complex

    @property
    def shape(self) -> tuple[int, ...]:
        """The image's shape."""
        return self._geometry.shape

    @property
    def cols_shape(self) -> tuple[int, ...]:
        """The shape that `im2col` returns."""
        return self._cols_shape

    @property
    def windows(self) -> tuple[int, ...]:
        """The number of windows along each spatial axis."""
        return self._geometry.windows

    @property
    def padding(self) -> Pairs:
        """The resolved ``(before, after)`` pair of each spatial axis."""
        return tuple((axis.before, axis.after) for axis in self._geometry.axes)

    def im2col(self, x: Any, out: Any = None, *, backend: str | None = None) -> Any:
        """`patchfold.im2col` with this plan's options."""
        self._check_image(shape_of(x, "x"))
        return routing.route(x).call(
            IM2COL, UnfoldOptions(self._geometry.window, backend, self._pad_value), (x, out)
        )

    def col2im(
        self,
        cols: Any,
        out: Any = None,
        reduce: str = "sum",
        *,
        weights: Any = None,
        bias: Any = None,
        fill: float | None = None,
        saturate: bool = False,
        dtype: Any = None,
        accumulate: bool = False,
        algorithm: str = "auto",
        backend: str | None = None,
    ) -> Any:
        """`patchfold.col2im` with this plan's shape and options."""
        given = shape_of(cols, "cols")
        if given != self.cols_shape:
            raise mismatch(self._geometry, given)
        taper, weights = (weights, None) if isinstance(weights, str) else (None, weights)
        window, shape = self._geometry.window, self.shape
        options = FoldOptions(
            window, dtype, shape, backend, reduce, taper, saturate, algorithm, fill, accumulate
        )
        return routing.route(cols).call(COL2IM, options, (cols, weights, bias, out))

    def explain(self, x: Any, *, backend: str | None = None) -> str:
        """How ``x`` would be unfolded and its columns summed back: backend, schedule and generated source.

        It also says why other schedules were turned down. The text is for people, and may change in any
        release.
        """
        self._check_image(shape_of(x, "x"))
        if backend is None and is_out_of_reach(x):
            return (
                f"{self!r}\n\nNo backend runs on {x.device}; the array library's own operators do the work."
            )
        image = argument(x.detach() if getattr(x, "requires_grad", False) else x, "x")
        unfold = UnfoldOptions(self._geometry.window, backend, self._pad_value)
        cols, text = calls.explain(IM2COL, unfold, [image])
        sections = [repr(self), text]
        if dtypes.family(image.view.dtype) != "float8":
            fold = FoldOptions(self._geometry.window, cast("Any", None), self.shape, backend)
            sections.append(calls.explain(COL2IM, fold, [*cols, None, None])[1])
        return "\n\n".join(sections)

    def _check_image(self, shape: tuple[int, ...]) -> None:
        if shape != self.shape:
            raise GeometryError(f"x has shape {shape} but the plan is for {self.shape}; make another plan")

    def _options(self) -> dict[str, Any]:
        """The arguments of `plan` that make this plan again."""
        window = self._geometry.window._replace(padding=self.padding)
        return {"shape": self.shape, **window._asdict(), "pad_value": self._pad_value}

    def _key(self) -> tuple[Any, ...]:
        value = self._pad_value
        # NaN must equal itself here, and -0.0 must differ from 0.
        pad_value = value if value == value and value != 0 else repr(complex(value))
        return tuple({**self._options(), "pad_value": pad_value}.values())

    def __eq__(self, other: object) -> bool:
        return self._key() == other._key() if isinstance(other, Plan) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key())

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle is a call of the public function, so it opens in every later release.
        return functools.partial(plan, **self._options()), ()

    def __repr__(self) -> str:
        defaults = {
            **(plan.__kwdefaults__ or {}),
            "shape": self.shape,
            "channels": len(self.shape) > len(self.windows),
        }
        shown = [
            f"{name}={value!r}" for name, value in self._options().items() if value != defaults.get(name)
        ]
        return (
            f"Plan({self.shape} -> {self.cols_shape}, {math.prod(self.shape):,} -> "
            f"{math.prod(self.cols_shape):,} elements, windows={self.windows}, {', '.join(shown)})"
        )


def plan(
    shape: Ints,
    kernel: Ints,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    layout: str = "columns",
    channels_last: bool = False,
    channels: bool = True,
    pad_mode: str = "constant",
    pad_value: complex = 0,
    flip: bool = False,
    append_ones: bool = False,
) -> Plan:
    """Check an image shape against `im2col`'s options, and return an immutable, hashable, picklable plan."""
    geometry = resolve(
        shape, kernel, stride, padding, dilation, layout, channels_last, channels, pad_mode, flip, append_ones
    )
    return Plan(geometry, geometry.cols_shape, dtypes.parse_number(pad_value, "pad_value"))

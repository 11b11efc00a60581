"""Plans: a validated geometry that can be kept, printed and applied."""

import functools
import math
from dataclasses import dataclass
from typing import Any

from patchfold import calls, frameworks
from patchfold.core import dtypes
from patchfold.core.errors import GeometryError
from patchfold.core.geometry import Geometry, resolve
from patchfold.core.parsing import Ints, Padding, Pairs
from patchfold.core.window import Shape, WindowOptions
from patchfold.operators.columns.mismatch import mismatch


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """`im2col` and `col2im` for one image shape and one set of options. Make one with `plan`."""

    _geometry: Geometry
    # The geometry works these out when first asked, under a lock, which `torch.compile` cannot follow.
    _window: WindowOptions
    _cols_shape: Shape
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
        self._check_image(frameworks.shape_of(x, "x"))
        kernel, *spelled = self._window
        return frameworks.route(x).im2col(x, kernel, tuple(spelled), self._pad_value, out, backend)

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
        given = frameworks.shape_of(cols, "cols")
        if given != self.cols_shape:
            raise mismatch(self._geometry, given)
        kernel, *spelled = self._window
        how = reduce, weights, bias, saturate, dtype, out, accumulate, algorithm, backend, fill
        return frameworks.route(cols).col2im(cols, self.shape, kernel, tuple(spelled), *how)

    def explain(self, x: Any, *, backend: str | None = None) -> str:
        """How ``x`` would be unfolded and its columns summed back: backend, schedule and generated source.

        The text is for people, and may change in any release.
        """
        if backend is None and frameworks.is_out_of_reach(x):
            self._check_image(tuple(x.shape))
            return (
                f"{self!r}\n\nNo backend runs on {x.device}; the array library's own operators do the work."
            )
        image = calls.argument(x.detach() if getattr(x, "requires_grad", False) else x, "x")
        self._check_image(image.view.shape)
        unfold = calls.unfold(self._geometry, image, self._pad_value, None, backend)
        steps = {"im2col": unfold}
        if dtypes.family(image.view.dtype) != "float8":
            cols = image._replace(view=unfold.target)
            steps["col2im"] = calls.fold(self._geometry, cols, backend=backend)
        sections = [repr(self)]
        for name, call in steps.items():
            sections.append(f"== {name} on backend {call.recipe.backend} ==")
            sections += [launch.explain() for launch in call.recipe.launches] or ["the result is empty"]
        return "\n\n".join(sections)

    def _check_image(self, shape: tuple[int, ...]) -> None:
        if shape != self.shape:
            raise GeometryError(f"x has shape {shape} but the plan is for {self.shape}; make another plan")

    def _options(self) -> dict[str, Any]:
        """The arguments of `plan` that make this plan again."""
        window = self._window._replace(padding=self.padding)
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
    spelled = stride, padding, dilation, layout, channels_last, channels, pad_mode, flip, append_ones
    geometry = resolve(shape, kernel, *spelled)
    return Plan(geometry, geometry.window, geometry.cols_shape, dtypes.parse_number(pad_value, "pad_value"))

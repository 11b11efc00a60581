"""Calls of the weighted windows, with their right results from a table of each tap's element."""

import math
from typing import NamedTuple

import ml_dtypes  # noqa: F401 (NumPy learns bfloat16's name)
import numpy as np

import patchfold as pf
from patchfold.core.window import WindowOptions
from patchfold.operators.weighted.definition import CORRELATION, LOGIT_GRADIENT
from patchfold.operators.weighted.options import WeightedOptions
from patchfold.runtime import calls
from support import kinds, memory

OPERATIONS = ("conv", "transpose", "correlation", "logit_gradient")
_EPSILON = {"float16": 2**-10, "bfloat16": 2**-7, "float32": 2**-20, "float64": 2**-48}


def each_axis(value, rank):
    return value if isinstance(value, tuple) else (value,) * rank


def elements_along(size, kernel, stride, dilation, padding, pad_mode):
    """For each window, the element under each tap; -1 for none."""
    if padding == "clamp":
        lines = [range(at % dilation, size, dilation) for at in range(size)]
        starts = [
            min(max(at // dilation - kernel // 2, 0), len(line) - kernel) for at, line in enumerate(lines)
        ]
        return np.array([line[start : start + kernel] for line, start in zip(lines, starts, strict=True)])
    extent = (kernel - 1) * dilation + 1
    if padding == "same":
        total = max(0, (-(-size // stride) - 1) * stride + extent - size)
        padding = total // 2, total - total // 2
    if pad_mode in ("constant", "ignore"):
        cells = np.pad(np.arange(size), padding, constant_values=-1)
    else:
        cells = np.pad(np.arange(size), padding, pad_mode)
    return np.array([cells[at : at + extent : dilation] for at in range(0, len(cells) - extent + 1, stride)])


class Case(NamedTuple):
    spatial: tuple
    kernel: tuple
    batch: tuple = (2,)
    groups: int = 1
    channels: int = 3  # of a group
    dtype: str = "float32"
    softmax: bool = False
    stride: object = 1
    padding: object = "same"  # a name, or a pair for each axis
    dilation: object = 1
    upsample: object = 1
    pad_mode: str = "constant"
    channels_last: bool = False
    phased: bool = False
    broadcast: tuple = ()  # axes of the weights

    @property
    def window(self):
        return {
            name: getattr(self, name)
            for name in ("stride", "padding", "dilation", "upsample", "pad_mode", "channels_last")
        }

    def table(self):
        """(K, *outputs): the flat index of each tap's element; -1 for none."""
        rank, table = len(self.kernel), np.zeros((), int)
        options = (
            each_axis(each, rank) for each in (self.stride, self.dilation, self.padding, self.upsample)
        )
        for dim, (size, kernel, stride, dilation, padding, upsample) in enumerate(
            zip(self.spatial, self.kernel, *options, strict=True)
        ):
            along = (
                elements_along(size, kernel, stride, dilation, padding, self.pad_mode).repeat(upsample, 0).T
            )
            along = np.expand_dims(along, [at for at in range(2 * rank) if at % rank != dim])
            table = np.where((table < 0) | (along < 0), -1, table * size + along)
        return table.reshape(-1, *table.shape[rank:])

    def as_data(self, planar):
        """From (*batch, G, C, *spatial)."""
        first = len(self.batch)
        array = planar.reshape(*self.batch, self.groups * self.channels, *planar.shape[first + 2 :])
        return np.moveaxis(array, first, -1) if self.channels_last else array

    def as_weights(self, planar):
        """From (*batch, G, K, *outputs)."""
        first, rank = len(self.batch) + 2, len(self.kernel)
        if self.channels_last:
            return np.moveaxis(planar, (first - 2, first - 1), (-2, -1))
        if not self.phased:
            return planar
        pairs = [
            n
            for size, each in zip(planar.shape[first:], each_axis(self.upsample, rank), strict=True)
            for n in (size // each, each)
        ]
        split = planar.reshape(*planar.shape[:first], *pairs)
        return split.transpose(*range(first), *range(first + 1, split.ndim, 2), *range(first, split.ndim, 2))

    def arrays(self, seed=0):
        return Arrays(self, np.random.default_rng(seed))

    def check(self, operation, backend, kind="numpy", seed=0, arrange=None):
        """``arrange`` gives the arrangement for an array of so many axes."""
        self.arrays(seed).check(operation, backend, kinds.KINDS[kind], arrange)


class Arrays:
    """x, y and the weights, planar and in double precision, with values that the case's type holds."""

    def __init__(self, case, random):
        self.case, self.table = case, case.table()
        planes = (*case.batch, case.groups)

        def values(*shape):
            real, imaginary = random.normal(size=(2, *shape))
            drawn = real + 1j * imaginary if "complex" in case.dtype else real
            return drawn.astype(case.dtype).astype(drawn.dtype)

        self.x = values(*planes, case.channels, *case.spatial)
        self.y = values(*planes, case.channels, *self.table.shape[1:])
        # Each weight's place in a flat list says which others it equals under broadcasting.
        whole = np.arange(math.prod(planes) * self.table.size).reshape(*planes, *self.table.shape)
        laid = case.as_weights(whole)
        self.kept = laid[tuple(slice(1 if dim in case.broadcast else None) for dim in range(laid.ndim))]
        same = np.empty(whole.size, int)
        same[laid] = self.kept
        self.weights = values(whole.size)[same].reshape(whole.shape)

    @property
    def given_weights(self):
        return self.weights.reshape(-1)[self.kept]

    def columns(self, x):
        flat = x.reshape(*x.shape[: -len(self.case.kernel)], math.prod(self.case.spatial))
        return np.where(self.table < 0, 0, flat[..., self.table])

    def softmax(self):
        axis = -self.table.ndim
        logits = (
            np.where(self.table < 0, -np.inf, self.weights)
            if self.case.pad_mode == "ignore"
            else self.weights
        )
        logits = np.minimum(logits, 1e300)
        powers = np.exp(logits - np.nan_to_num(logits.max(axis, keepdims=True)))
        return powers / np.maximum(powers.sum(axis, keepdims=True), 1)

    def expected(self, operation, size=lambda values: values):
        """The results; or with ``size=abs``, the sums of their terms' sizes."""
        case, taps, x, y = self.case, -self.table.ndim, size(self.x), size(self.y)
        uses_softmax = case.softmax or operation == "logit_gradient"
        weights = self.softmax() if uses_softmax else size(self.weights)
        spread = np.expand_dims(np.where(self.table < 0, 0, weights), taps - 1)
        if operation == "conv":
            return [case.as_data((spread * self.columns(x)).sum(taps))]
        if operation == "transpose":
            sums = np.zeros((*y.shape[: taps + 1], math.prod(case.spatial) + 1), y.dtype)
            np.add.at(sums, (..., self.table), spread * np.expand_dims(y, taps))
            return [case.as_data(sums[..., :-1].reshape(x.shape))]
        products = np.where(self.table < 0, 0, (np.expand_dims(y, taps) * self.columns(x)).sum(taps - 1))
        if operation == "correlation":
            return [0.5 * case.as_weights(products).sum(case.broadcast, keepdims=True)]
        mean = size(-(weights * products).sum(taps, keepdims=True))
        return [case.as_weights(weights * (products + mean)), case.as_weights(weights)]

    def run(self, operation, backend, place):
        case, kernel = self.case, self.case.kernel
        x, y, weights = (
            place(each.astype(case.dtype))
            for each in (case.as_data(self.x), case.as_data(self.y), self.given_weights)
        )
        if operation == "conv":
            return [
                pf.adaptive_conv(x, weights, kernel, softmax=case.softmax, **case.window, backend=backend)
            ]
        if operation == "transpose":
            shape = case.as_data(self.x).shape
            return [
                pf.adaptive_conv_transpose(
                    y, weights, shape, kernel, softmax=case.softmax, **case.window, backend=backend
                )
            ]
        window = WindowOptions(
            kernel,
            case.stride,
            case.padding,
            case.dilation,
            "columns",
            case.channels_last,
            True,
            case.pad_mode,
            False,
            False,
        )
        options = WeightedOptions(window, backend, case.upsample, probabilities=True)
        if operation == "logit_gradient":
            return calls.call(LOGIT_GRADIENT, options, (y, x, weights, None, None))
        if not (case.broadcast or case.phased):
            return [
                pf.local_correlation(
                    y, x, kernel, groups=case.groups, scale=0.5, **case.window, backend=backend
                )
            ]
        options = options._replace(
            scale=0.5, groups=case.groups, shape=self.kept.shape, phased=case.phased, probabilities=False
        )
        return [calls.call(CORRELATION, options, (y, x, None))]

    def check(self, operation, backend, kind=kinds.KINDS["numpy"], arrange=None):
        def place(values):
            return kind.place(values, arrange(values.ndim) if arrange else memory.Arrangement()).array

        results = [kind.fetch(each) for each in self.run(operation, backend, place)]
        with np.errstate(invalid="ignore"):
            expected, sizes = self.expected(operation), self.expected(operation, np.abs)
        for got, right, size in zip(results, expected, sizes, strict=True):
            assert (got.shape, got.dtype.name) == (right.shape, self.case.dtype)
            assert_close(got, right, size)


def assert_close(got, right, size):
    """To rounding, for sums whose terms' sizes add up to ``size``. Results that are not finite must be so."""
    part = got.real.dtype.name
    got, finite = got.astype(right.dtype), np.isfinite(right)
    assert np.array_equal(np.isfinite(got), finite)
    # float16 has subnormals, which a stored softmax reaches.
    allowed = 2 * _EPSILON[part] * size.real[finite] + (1e-5 if part == "float16" else 1e-30)
    excess = np.abs(got[finite] - right[finite]) / allowed
    assert not excess.size or excess.max() <= 1, (
        f"{(excess > 1).sum()} of {got.size} are off, by up to {excess.max():.3g} times the bound"
    )

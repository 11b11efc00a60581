"""Derivatives of the weighted windows. Without a softmax, each operator's gradients are the other two.

With p the softmax of the logits and c the correlation of the outputs' gradient with the image, the logits'
gradient is p·(c − Σ p·c). One kernel computes that. Rarer derivatives make p in the library's own operators.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

from patchfold.core.library import Library
from patchfold.core.operator import Arrays
from patchfold.core.window import Shape
from patchfold.operators.weighted.options import WeightAxes, WeightedOptions
from patchfold.operators.weighted.portable import Windows, summed_to


class _Family:
    """The operators, for one window on one image."""

    def __init__(self, lib: Library, options: WeightedOptions, image: Shape) -> None:
        self.lib, self.options, self.image = lib, options, tuple(image)
        self.shared = options[:4]

    def conv(self, x: Any, weight: Any, softmax: bool = False) -> Any:
        options = WeightedOptions(*self.shared, softmax, self.options.scale)
        return self.lib.apply("adaptive_conv", options, x, weight)

    def transpose(self, y: Any, weight: Any, softmax: bool = False) -> Any:
        options = WeightedOptions(*self.shared, softmax, self.options.scale, shape=self.image)
        return self.lib.apply("adaptive_conv_transpose", options, y, weight)

    def correlation(self, y: Any, x: Any, shape: Shape) -> Any:
        axes = self._axes(shape)
        options = WeightedOptions(
            *self.shared, False, self.options.scale, int(axes.groups), tuple(shape), bool(axes.phases)
        )
        return self.lib.apply("local_correlation", options, y, x)

    def logit_gradient(self, y: Any, x: Any, logits: Any, probabilities: bool) -> tuple[Any, Any]:
        """And their softmax, if it is wanted or at hand."""
        if not self._broadcasts(logits.shape, y.shape):
            options = WeightedOptions(*self.shared, False, self.options.scale, probabilities=probabilities)
            found: tuple[Any, Any] = self.lib.apply("adaptive_conv_logit_gradient", options, y, x, logits)
            return found
        windows = self.windows(logits)
        softmax = windows.softmax(logits)
        gradient = windows.through(softmax, self.correlation(y, x, softmax.shape))
        return windows.narrow(summed_to(self.lib, gradient, logits.shape)), windows.narrow(softmax)

    def softmax_tangent(self, logits: Any, tangent: Any) -> tuple[Any, Any]:
        """The softmax, and its tangent."""

        def softmax(logits: Any) -> Any:
            windows = self.windows(logits)
            return windows.narrow(windows.softmax(logits))

        def change(logits: Any, tangent: Any) -> Any:
            windows = self.windows(logits)
            return windows.narrow(windows.through(windows.softmax(logits), tangent))

        return self.lib.step(softmax, logits), self.lib.step(change, logits, tangent)

    def windows(self, like: Any) -> Windows:
        return Windows(self.lib, self.options, self.image, like)

    def _axes(self, weights: Shape) -> WeightAxes:
        window = self.options.window
        return WeightAxes.of(window, weights, len(self.image) - window.rank - window.channels)

    def _broadcasts(self, weights: Shape, outputs: Shape) -> bool:
        """By counting, which takes a training step a tenth of the time that comparing the axes would."""
        axes, channels = self._axes(weights), self.options.window.split(outputs)[1]
        return (
            bool(math.prod(weights) * channels != math.prod(outputs) * axes.groups * axes.taps)
            or channels == 0
        )


def _product_rule(lib: Library, product: Any, factors: Arrays, tangents: Arrays) -> Any:
    (left, right), (of_left, of_right) = factors, tangents
    if of_left is None or of_right is None:
        return product(left, of_right) if of_left is None else product(of_left, right)
    return lib.step(operator.add, product(of_left, right), product(left, of_right))


def _weighted_tangents(family: _Family, product: Any, inputs: Arrays, tangents: Arrays) -> Arrays:
    (values, weight), (of_values, of_weight) = inputs, tangents
    if of_weight is None:
        return [product(of_values, weight, family.options.softmax)]
    if family.options.softmax:
        weight, of_weight = family.softmax_tangent(weight, of_weight)
    return [_product_rule(family.lib, product, (values, weight), (of_values, of_weight))]


def conv_tangents(lib: Library, options: WeightedOptions, inputs: Arrays, tangents: Arrays) -> Arrays:
    family = _Family(lib, options, inputs[0].shape)
    return _weighted_tangents(family, family.conv, inputs, tangents)


def transpose_tangents(lib: Library, options: WeightedOptions, inputs: Arrays, tangents: Arrays) -> Arrays:
    family = _Family(lib, options, options.shape)
    return _weighted_tangents(family, family.transpose, inputs, tangents)


def correlation_tangents(lib: Library, options: WeightedOptions, inputs: Arrays, tangents: Arrays) -> Arrays:
    return [
        _product_rule(lib, lambda *pair: lib.apply("local_correlation", options, *pair), inputs, tangents)
    ]


def conv_gradients(
    lib: Library, options: WeightedOptions, inputs: Arrays, needed: Sequence[bool], gradients: Arrays
) -> Arrays:
    (x, weight), (gradient,), family = inputs, gradients, _Family(lib, options, inputs[0].shape)
    if options.softmax and needed[1]:
        of_weight, softmax = family.logit_gradient(gradient, x, weight, needed[0])
        return family.transpose(gradient, softmax) if needed[0] else None, of_weight
    return (
        family.transpose(gradient, lib.conjugate(weight), options.softmax) if needed[0] else None,
        family.correlation(gradient, lib.conjugate(x), weight.shape) if needed[1] else None,
    )


def transpose_gradients(
    lib: Library, options: WeightedOptions, inputs: Arrays, needed: Sequence[bool], gradients: Arrays
) -> Arrays:
    (y, weight), (gradient,), family = inputs, gradients, _Family(lib, options, options.shape)
    of_y = family.conv(gradient, lib.conjugate(weight), options.softmax) if needed[0] else None
    if not needed[1]:
        return of_y, None
    if options.softmax:
        return of_y, family.logit_gradient(y, gradient, weight, False)[0]
    return of_y, family.correlation(lib.conjugate(y), gradient, weight.shape)


def correlation_gradients(
    lib: Library, options: WeightedOptions, inputs: Arrays, needed: Sequence[bool], gradients: Arrays
) -> Arrays:
    (query, x), (gradient,), family = inputs, gradients, _Family(lib, options, inputs[1].shape)
    return (
        family.conv(lib.conjugate(x), gradient) if needed[0] else None,
        family.transpose(lib.conjugate(query), gradient) if needed[1] else None,
    )


def logit_tangents(lib: Library, options: WeightedOptions, inputs: Arrays, tangents: Arrays) -> Arrays:
    (y, x, logits), (of_y, of_x, of_logits), family = inputs, tangents, _Family(lib, options, inputs[1].shape)

    def by_softmax(logits: Any, change: Any, correlation: Any) -> Any:
        windows = family.windows(logits)
        softmax, change = windows.softmax(logits), windows.wide(change)
        shift = windows.over_taps(change * windows.wide(correlation))
        return windows.narrow(change * windows.centred(softmax, correlation) - softmax * shift)

    def gradient(y: Any, x: Any) -> Any:
        return family.logit_gradient(y, x, logits, False)[0]

    terms = []
    if of_y is not None or of_x is not None:  # The gradient is bilinear in these two.
        terms.append(_product_rule(lib, gradient, (y, x), (of_y, of_x)))
    if of_logits is None:
        of_softmax = lib.xp.zeros_like(logits)
    else:
        of_softmax = family.softmax_tangent(logits, of_logits)[1]
        terms.append(lib.step(by_softmax, logits, of_softmax, family.correlation(y, x, logits.shape)))
    if not options.probabilities:
        of_softmax = lib.xp.zeros_like(of_softmax.reshape((*options.window.split(x.shape)[0], -1))[..., :0])
    return terms[0] if len(terms) == 1 else lib.step(operator.add, *terms), of_softmax


def logit_gradients(
    lib: Library, options: WeightedOptions, inputs: Arrays, needed: Sequence[bool], gradients: Arrays
) -> Arrays:
    (y, x, logits), (of_gradient, of_softmax), family = (
        inputs,
        gradients,
        _Family(lib, options, inputs[1].shape),
    )
    windows = family.windows(logits)
    of_softmax = windows.wide(of_softmax) if options.probabilities and of_softmax is not None else None
    if of_gradient is None and of_softmax is None:
        return None, None, None
    softmax, of_y, of_x = windows.softmax(logits), None, None
    if of_gradient is not None:
        of_correlation = windows.narrow(windows.through(softmax, of_gradient))
        of_y = family.conv(x, of_correlation) if needed[0] else None
        of_x = family.transpose(y, of_correlation) if needed[1] else None
        if needed[2]:
            given, correlation = (
                windows.wide(of_gradient),
                windows.wide(family.correlation(y, x, logits.shape)),
            )
            term = given * windows.centred(softmax, correlation) - correlation * windows.over_taps(
                given * softmax
            )
            of_softmax = term if of_softmax is None else of_softmax + term
    return of_y, of_x, windows.narrow(windows.through(softmax, of_softmax)) if needed[2] else None

"""A block of weighted windows, and the ways to write it in PyTorch. Its padding is "same", with zeros."""

import itertools
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F

import patchfold as pf


class Block(NamedTuple):
    name: str
    op: str
    shape: list[int]  # of the image
    kernel: list[int]
    groups: int
    dtype: str
    dilation: int = 1
    upsample: int = 1
    softmax: bool = False
    channels_last: bool = False

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def channels(self) -> int:
        return self.shape[-1 if self.channels_last else 1]

    @property
    def spatial(self) -> list[int]:
        return self.shape[1:-1] if self.channels_last else self.shape[2:]

    def shapes(self) -> tuple[list[int], list[int], list[int]]:
        """Of the two inputs and of the result."""
        outputs = [size * self.upsample for size in self.spatial]
        y, weight = (
            [self.shape[0], *outputs, *own] if self.channels_last else [self.shape[0], *own, *outputs]
            for own in ([self.channels], [self.groups, self.taps])
        )
        return (self.shape, weight, y) if self.op == "adaptive_conv" else (y, self.shape, weight)

    def multiply_adds(self) -> int:
        return math.prod(self.shape) * self.upsample ** len(self.kernel) * self.taps

    def patchfold(self, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        window = {"dilation": self.dilation, "upsample": self.upsample, "channels_last": self.channels_last}
        if self.op == "adaptive_conv":
            return pf.adaptive_conv(first, second, self.kernel, softmax=self.softmax, **window)
        return pf.local_correlation(first, second, self.kernel, groups=self.groups, **window)

    def columns(self, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        """Unfold, multiply and sum."""
        x, other = (first, second) if self.op == "adaptive_conv" else (second, first)
        cols = self._unfolded(x.movedim(-1, 1) if self.channels_last else x)
        cols = cols.reshape(len(x), self.groups, -1, self.taps, *self._phased(1))
        if self.op == "adaptive_conv":
            weight = self._normalised(other)
            weight = weight.movedim((-2, -1), (1, 2)) if self.channels_last else weight
            y = (cols * weight.reshape(len(x), self.groups, 1, self.taps, *self._phased(self.upsample))).sum(
                3
            )
            y = y.reshape(len(x), self.channels, *(size * self.upsample for size in self.spatial))
            return y.movedim(1, -1).contiguous() if self.channels_last else y
        query = other.movedim(-1, 1) if self.channels_last else other
        sums = (cols * query.reshape(len(x), self.groups, -1, 1, *self._phased(self.upsample))).sum(2)
        sums = sums.reshape(len(x), self.groups, self.taps, *query.shape[2:])
        return sums.movedim((1, 2), (-2, -1)).contiguous() if self.channels_last else sums

    def slices(self, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        """A loop over shifted views of the padded image, in its own channel order."""
        x, other = (first, second) if self.op == "adaptive_conv" else (second, first)
        own = -1 if self.channels_last else 2  # the axis of a group's channels, or of its taps
        padded = F.pad(x, [0, 0] * self.channels_last + self._sides())
        views = []
        for taps in itertools.product(*map(range, self.kernel)):
            box = [
                slice(at * self.dilation, at * self.dilation + n)
                for at, n in zip(taps, self.spatial, strict=True)
            ]
            views.append(self._grouped(padded[(..., *box, *[slice(None)] * self.channels_last)], 1))
        if self.op == "adaptive_conv":
            weights = self._grouped(self._normalised(other), self.upsample).unbind(own)
            result = sum(view * weight.unsqueeze(own) for view, weight in zip(views, weights, strict=True))
        else:
            query = self._grouped(other, self.upsample)
            result = torch.stack([(query * view).sum(own) for view in views], own)
        return result.reshape(self.shapes()[2])

    def _normalised(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.softmax(-1 if self.channels_last else 2) if self.softmax else weight

    def _phased(self, phases: int) -> list[int]:
        """Each spatial axis, followed by one for its outputs if there is upsampling."""
        return [
            count for size in self.spatial for count in ((size, phases) if self.upsample > 1 else (size,))
        ]

    def _grouped(self, array: torch.Tensor, phases: int) -> torch.Tensor:
        own, spatial = (self.groups, -1), self._phased(phases)
        return (
            array.reshape(len(array), *spatial, *own)
            if self.channels_last
            else array.reshape(len(array), *own, *spatial)
        )

    def _sides(self) -> list[int]:
        return [taps // 2 * self.dilation for taps in reversed(self.kernel) for _ in range(2)]

    def _unfolded(self, x: torch.Tensor) -> torch.Tensor:
        if len(self.kernel) < 3:
            kernel = [1, *self.kernel][-2:]
            image = x.unsqueeze(2) if len(self.kernel) == 1 else x
            return F.unfold(image, kernel, self.dilation, [taps // 2 * self.dilation for taps in kernel])
        windows = F.pad(x, self._sides())  # `F.unfold` takes no volumes.
        for dim, taps in enumerate(self.kernel, 2):
            windows = windows.unfold(dim, (taps - 1) * self.dilation + 1, 1)[..., :: self.dilation]
        return windows.permute(0, 1, 5, 6, 7, 2, 3, 4).contiguous()

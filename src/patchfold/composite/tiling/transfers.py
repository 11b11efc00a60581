"""`device`: tiles go to the function as PyTorch tensors on that device, and its results come back."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from patchfold.composite.tiling import cutting, detour
from patchfold.composite.tiling.carrier import Carrier
from patchfold.composite.tiling.images import Image
from patchfold.composite.tiling.structure import mapped
from patchfold.core.dtypes import Array, DType
from patchfold.core.errors import BackendError
from patchfold.core.view import HOST, View
from patchfold.core.window import Shape
from patchfold.runtime.arguments import allocate, argument

try:
    import torch

    from patchfold.arrays.torch import numpy_type, torch_type
except ImportError as error:
    raise BackendError("device= hands fn PyTorch tensors, so it needs PyTorch; install torch") from error


def parse(device: Any) -> Any:
    """A bare "cuda" stays so, and need not exist here: each worker of a cluster takes its own."""
    try:
        return torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise BackendError(
            f'device={device!r} is not known to PyTorch; pass one such as "cuda" or "cpu"'
        ) from error


def carrier(image: Image, device: Any) -> Carrier:
    try:
        device = torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:  # as each kind of missing device raises
        raise BackendError(
            f"device={str(device)!r} cannot be used ({error}); pass one that PyTorch has here"
        ) from error
    if image.device != HOST:
        return _BetweenDevices(image, device)
    return (_ToCuda if device.type == "cuda" else _FromHost)(image, device)


def _can_move(leaf: Any) -> bool:
    """Anything else is left as it is, to be fetched or refused as without `device`."""
    return isinstance(leaf, torch.Tensor) and not detour.needs_gradient(leaf)


class _BetweenDevices(Carrier):
    """The image is on a GPU, whose work is queued anyway."""

    def __init__(self, image: Image, device: Any) -> None:
        super().__init__(image)
        self.device, self.home = device, torch.device("cuda", image.device.key)

    def receive(self, sent: Any) -> Any:
        return (sent if isinstance(sent, torch.Tensor) else torch.from_dlpack(sent)).to(self.device)

    def fetch(self, value: Any) -> tuple[Any, None]:
        return mapped(self._back, value), None

    def _back(self, leaf: Any) -> Any:
        if not _can_move(leaf):
            return leaf
        library, tensor = self.like.adapter.namespace, leaf.to(self.home)
        return tensor if library is torch else library.from_dlpack(tensor)  # which orders the two streams


class _FromHost(Carrier):
    """Results are copied, since the function may reuse their memory while they are being blended."""

    overlaps = True

    def __init__(self, image: Image, device: Any) -> None:
        super().__init__(image)
        self.device, self.host = device, argument(torch.empty(0, device="cpu"), "x")
        self.empty = cutting.Stacks(self.host)

    def send(self, stack: View) -> Any:
        return stack.owner

    def receive(self, sent: Any) -> Any:
        return sent.to(self.device)

    def beside(self, values: Array) -> Any:
        return torch.from_numpy(values).to(self.device)

    def fetch(self, value: Any) -> tuple[Any, Callable[[], None] | None]:
        return mapped(self._copy, value), None

    def _copy(self, leaf: Any) -> Any:
        if _can_move(leaf):
            return allocate(self.host, tuple(leaf.shape), numpy_type(leaf.dtype)).owner.copy_(leaf)
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


@functools.cache
def _streams(device: Any) -> tuple[Any, Any]:
    """The same for every call, since PyTorch reuses memory only on the stream that it was first taken for."""
    return torch.cuda.Stream(device), torch.cuda.Stream(device)


class _ToCuda(_FromHost):
    """Each direction has a stream of its own, and pinned memory, so that no copy holds up the function."""

    def __init__(self, image: Image, device: Any) -> None:
        super().__init__(image, device)
        self.uploads, self.downloads = _streams(device)
        self.empty = self._pinned

    def _pinned(self, shape: Shape, dtype: DType) -> View:
        with torch.cuda.device(self.device):
            return argument(
                torch.empty(shape, dtype=torch_type(dtype), device="cpu", pin_memory=True), "x"
            ).view

    def send(self, stack: View) -> Any:
        with torch.cuda.stream(self.uploads):
            return stack.owner.to(self.device, non_blocking=True), self.uploads.record_event()

    def receive(self, sent: Any) -> Any:
        (tensor, arrived), stream = sent, torch.cuda.current_stream(self.device)
        stream.wait_event(arrived)
        tensor.record_stream(stream)
        return tensor

    def beside(self, values: Array) -> Any:
        return torch.from_numpy(values).pin_memory().to(self.device, non_blocking=True)

    def fetch(self, value: Any) -> tuple[Any, Callable[[], None] | None]:
        return mapped(self._copy, value), self.downloads.record_event().synchronize

    def _copy(self, leaf: Any) -> Any:
        if not (_can_move(leaf) and leaf.device == self.device):
            return super()._copy(leaf)
        held = leaf.clone(memory_format=torch.contiguous_format)
        self.downloads.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self.downloads):
            landing = torch.empty(held.shape, dtype=held.dtype, device="cpu", pin_memory=True)
            landing.copy_(held, non_blocking=True)
        held.record_stream(self.downloads)
        return landing

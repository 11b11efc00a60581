"""How tiles reach the function and come back. Without `device` they stay where the image is."""

from collections.abc import Callable
from typing import Any

from patchfold.composite.tiling import cutting, detour
from patchfold.composite.tiling.images import Image
from patchfold.core.dtypes import Array, DType
from patchfold.core.view import View
from patchfold.core.window import Shape


class Carrier:
    # Whether another thread cuts and blends. It calls `empty` and `send`, and waits by what `fetch` returns.
    overlaps = False

    def __init__(self, image: Image) -> None:
        self.image, self.like, self.takes_detour = image, image.like, detour.is_needed(image.given)
        self.empty: Callable[[Shape, DType], View] = cutting.Stacks(self.like)

    def send(self, stack: View) -> Any:
        return self.like.adapter.result(stack, self.like.array)

    def receive(self, sent: Any) -> Any:
        """The stack as the function gets it."""
        return detour.beside(sent, self.image.given) if self.takes_detour else sent

    def beside(self, values: Array) -> Any:
        """A small table, as the same kind of array."""
        return self.receive(self.like.adapter.upload(values, self.like.view))

    def fetch(self, value: Any) -> tuple[Any, Callable[[], None] | None]:
        """What the function returned, where the image is; and what to call before reading it."""
        return value, None

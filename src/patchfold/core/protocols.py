"""The two protocols: adapters turn arrays into views, and backends run problems on views."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, runtime_checkable

from patchfold.core.dtypes import Array, DType
from patchfold.core.view import View, host_array
from patchfold.operators.columns.problem import Problem, Views


class Adapter(ABC):
    """One array library. ``name`` is the argument's, for messages."""

    # The library's module, if its arrays can be sliced and written, and it has `moveaxis` and `matmul(out=)`.
    namespace: Any = None

    @abstractmethod
    def view(self, array: Any, name: str) -> View:
        """The array's memory, in place."""

    @abstractmethod
    def empty(self, like: View, shape: tuple[int, ...], dtype: DType) -> View:
        """New contiguous memory on the device of ``like``. Raises `MemoryError` if there is none."""

    def view_for_writing(self, array: Any) -> View:
        return self.view(array, "out")

    def result(self, filled: View, like: Any) -> Any:
        """The caller's kind of array for a view from `empty`, once its kernels are launched."""
        return filled.owner

    def finished(self, view: View, written: bool) -> None:  # noqa: B027 (an optional hook)
        """Called for the input and for ``out`` once the kernels that use them are launched."""

    def array_of(self, view: View) -> Any:
        """With a `namespace`: the library's array for a view of part of ``view.owner``."""
        return host_array(view)

    def to_host(self, view: View) -> Array:
        return host_array(view)

    def from_host(self, values: Array, like: View) -> Any:
        """With a `namespace`: the library's array on the device of ``like``; on the host, not a copy."""
        return values


@dataclass(frozen=True)
class Status:
    """Whether a backend can run here. `detail` names its devices, or says what is missing."""

    available: bool
    detail: str


class Launch(Protocol):
    """A problem, ready to run."""

    def __call__(self, views: Views) -> None: ...

    def explain(self) -> str:
        """The schedule and the generated source."""


# Called with the addresses of the image and of the columns, and a CUDA stream.
Shortcut: TypeAlias = Callable[[int, int, int], None]


@runtime_checkable
class OffersShortcut(Protocol):
    """A launch may also be this, for small calls, which cost more in Python than in their kernel."""

    def shortcut(self) -> Shortcut | None:
        """The launch of a problem with no weights and no bias, with all else decided beforehand."""


class Backend(Protocol):
    """A module of `patchfold.devices`."""

    def status(self) -> Status: ...

    def prepare(self, problem: Problem) -> Launch:
        """Check and compile, so that the launch has nothing left to refuse."""

"""The two protocols below an operator: an adapter for each array library, and a launch for each kernel."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from patchfold.core.dtypes import Array, DType
from patchfold.core.scripts import Script
from patchfold.core.view import ArrayType, Device, View, host_array

# From a call's first array to a new array beside it, and its address.
Allocator: TypeAlias = Callable[[Any], tuple[Any, int]]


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

    def finished(self, view: View) -> None:  # noqa: B027 (an optional hook)
        """Called for each of the caller's arrays once the kernels that use it are launched."""

    def written(self, array: Any) -> None:  # noqa: B027 (an optional hook)
        """Called for ``out``, likewise."""

    def devices(self, array: Any) -> list[Device]:
        """Where the array lives, if the library has devices that no backend may run."""
        return []

    def has_doubles(self, array: Any) -> bool:
        return True

    def array_of(self, view: View) -> Any:
        """With a `namespace`: the library's array for a view of part of ``view.owner``."""
        return host_array(view)

    def to_host(self, view: View) -> Array:
        return host_array(view)

    def from_host(self, values: Array, like: View) -> Any:
        """With a `namespace`: the library's array on the device of ``like``; on the host, not a copy."""
        return values

    def upload(self, values: Array, like: View) -> Any:
        """As `from_host`, if possible without waiting for the work that is queued on the device."""
        return self.from_host(values, like)


class WarmAdapter(Adapter):
    """A library whose arrays a repeated call takes by their addresses, without making views."""

    plain_types: tuple[type, ...]  # exactly these; a subclass may behave otherwise

    @abstractmethod
    def identify(self, array: Any) -> tuple[Hashable, int]:
        """A key that settles all that `view` would say but the address; and the address."""

    @abstractmethod
    def allocator(self, shape: tuple[int, ...], dtype: DType, device: Device) -> Allocator:
        """As `empty`."""

    def stream_finder(self, device: Device) -> Callable[[], int]:
        """What tells the caller's current stream."""
        return int


class Argument(NamedTuple):
    array: Any
    adapter: Adapter
    view: View


Arguments: TypeAlias = Sequence[Argument | None]


@dataclass(frozen=True)
class Status:
    """Whether a backend can run here. `detail` names its devices, or says what is missing."""

    available: bool
    detail: str


class Launch(ABC):
    """Compiled kernels, for arrays of given signatures."""

    needs_arguments = False  # Addresses alone will not do.
    workspace: ArrayType | None = None  # an array of its own for each call, which follows the results

    @abstractmethod
    def __call__(self, addresses: list[int], stream: Any, arguments: Arguments = ()) -> None:
        """``addresses`` are those of the inputs and then the results, with 0 for an absent one.

        ``arguments`` are the same arrays. They may be left out if all are on the host or on ``stream``.
        """

    def by_address(self) -> Callable[[list[int], Any], None]:
        """The quickest way to call it without ``arguments``."""
        return self.__call__

    def write(self, script: Script) -> None:
        """The same as lines of a script, which has the variables ``addresses`` and ``stream``."""
        script.add(f"{script.name(self.by_address())}(addresses, stream)")

    @abstractmethod
    def explain(self) -> str:
        """The schedule and the generated source."""


class InOrder(Launch):
    def __init__(self, launches: Sequence[Launch], workspace: ArrayType | None = None) -> None:
        self.launches, self.workspace = launches, workspace

    @staticmethod
    def of(launches: Sequence[Launch]) -> Launch:
        return launches[0] if len(launches) == 1 else InOrder(launches)

    def __call__(self, addresses: list[int], stream: Any, arguments: Arguments = ()) -> None:
        for launch in self.launches:
            launch(addresses, stream, arguments)

    def explain(self) -> str:
        return "\n\n".join(launch.explain() for launch in self.launches) or "the result is empty"

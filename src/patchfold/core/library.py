"""The few array operations in which derivatives and portable versions are written for all frameworks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from patchfold.core.dtypes import Array, DType
from patchfold.core.geometry import Axis
from patchfold.core.view import ArrayType


class Library(ABC):
    # The module, for the functions that it spells as NumPy does.
    xp: Any

    @abstractmethod
    def apply(self, name: str, options: Any, *inputs: Any, like: Any = None) -> Any:
        """An operator, differentiable. Its result may take the memory order of ``like``."""

    def step(self, function: Callable[..., Any], *arrays: Any) -> Any:
        """A part of a forward-mode rule that uses the library's own operators."""
        return function(*arrays)

    def detached(self, array: Any) -> Any:
        """The same values, as a constant."""
        return array

    def conjugate(self, factor: Any) -> Any:
        """A product's factor, as it appears in the other's gradient. Libraries differ on complex ones."""
        return factor

    def overlap_add(self, grid: Any, axes: Sequence[Axis]) -> Any:
        """The sum of windows, ``(*planes, *taps, *windows)``, if the library has an operator for it."""
        return None

    @abstractmethod
    def dtype(self, array: Any) -> DType: ...

    @abstractmethod
    def cast(self, array: Any, dtype: DType) -> Any: ...

    @abstractmethod
    def constant(self, values: Array, like: Any) -> Any:
        """On the device of ``like``."""

    @abstractmethod
    def one(self, dtype: DType, like: Any) -> Any:
        """A scalar on the device of ``like``."""

    @abstractmethod
    def arange(self, count: int, like: Any) -> Any: ...

    @abstractmethod
    def permute(self, array: Any, order: Sequence[int]) -> Any: ...

    @abstractmethod
    def append(self, array: Any, dim: int, value: complex) -> Any:
        """One more entry along ``dim``."""

    @abstractmethod
    def take(self, array: Any, dim: int, index: Any) -> Any: ...

    @abstractmethod
    def scatter(self, array: Any, dim: int, index: Any, size: int, reduce: str) -> Any:
        """The "sum", "max" or "min" of the entries with each index below ``size``, or the identity."""

    def table(self, given: Any, number: DType, like: Any) -> Any:
        """Weights or a bias, ready to meet ``like``; or None. Its device may lack the type that was given."""
        return None if given is None else self.beside(self.cast(given, number), like)

    def reshape(self, array: Any, batch: int, shape: Sequence[int]) -> Any:
        """The first ``batch`` axes stay as they are, on whichever devices they lie."""
        return array.reshape(shape)

    def computable(self, accumulator: DType, like: Any) -> DType:
        """The nearest type that the library computes with on the device of ``like``."""
        return accumulator

    def types(self, arrays: Sequence[Any]) -> list[Any]:
        return [None if each is None else ArrayType(tuple(each.shape), self.dtype(each)) for each in arrays]

    @abstractmethod
    def map(self, function: Callable[[dict[int, Any]], Any], arrays: dict[int, Any]) -> Sequence[Any]:
        """Each of the function's results, stacked over the first axis of the arrays."""

    def beside(self, table: Any, like: Any) -> Any:
        """A table may be on the host when the columns are not."""
        return table

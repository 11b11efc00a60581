"""The few array operations in which derivatives and portable versions are written for all frameworks."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from patchfold.core.dtypes import Array, DType
from patchfold.frameworks.requests import Folding, Unfolding


class Library(ABC):
    # The module, for the functions that it spells as NumPy does.
    xp: Any

    @abstractmethod
    def unfold(self, request: Unfolding, x: Any) -> Any:
        """By patchfold's kernels, and differentiable."""

    @abstractmethod
    def fold(self, request: Folding, cols: Any, weights: Any = None, bias: Any = None) -> Any:
        """By patchfold's kernels, and differentiable."""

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

    def place(self, array: Any) -> tuple[Any, DType]:
        """Its device, as far as that is known before the graph runs, and its type."""
        return None, self.dtype(array)

    def beside(self, table: Any, like: Any) -> Any:
        """A table may be on the host when the columns are not."""
        return table

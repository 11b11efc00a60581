"""What a family states about each of its operators. The runtime and the frameworks do the rest."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

from patchfold.core.dtypes import Array
from patchfold.core.errors import BackendError
from patchfold.core.library import Library
from patchfold.core.protocols import Launch
from patchfold.core.view import ArraySignature, ArrayType
from patchfold.core.window import Shape, WindowOptions


class Options(Protocol):
    """A named tuple of all that a call says besides its arrays. `window` comes first."""

    @property
    def window(self) -> WindowOptions: ...

    @property
    def backend(self) -> Any: ...

    def key(self) -> Hashable:
        """For the cache. `marshal.dumps` is the quickest key that tells 3 from 3.0, and 0.0 from -0.0."""


O = TypeVar("O", bound=Options)  # noqa: E741
# In the order of an operator's names for them. An absent input, or a result with no `out`, is None.
Arrays: TypeAlias = Sequence[Any]
Types: TypeAlias = Sequence[ArrayType | None]
# Options in plain tuples, which are quicker to make than named ones: the window's, and then the others.
Spelled: TypeAlias = tuple[Any, ...]
Signatures: TypeAlias = Sequence[ArraySignature | None]


class Operator(ABC, Generic[O]):
    """Apart from `check`, every method takes options that have been checked."""

    name: str
    options: Callable[..., O]
    inputs: tuple[str, ...]  # The first one's library and device are the call's.
    results: tuple[str, ...] = ("out",)  # as a caller would name an array to write each to
    optional: tuple[str, ...] = ()  # inputs that may be None
    tables: tuple[str, ...] = ()  # small inputs, which may stay on the host
    batched: tuple[str, ...]  # inputs that start with the batch axes, as all results do
    saved: tuple[str, ...] = ()  # inputs whose values the derivatives need
    numbers: tuple[str, ...] = ()  # options that must not be traced
    autocasts = False  # Under PyTorch's autocast, its inputs are converted as those of `matmul` are.
    # The options after `window`, in PyTorch's schema language; and those that go with `out`. Exported
    # programs store them, so they may only gain entries that have defaults.
    schema: str
    out_schema = ""

    def named(self, spelled: Spelled) -> O:
        return self.options(WindowOptions(*spelled[0]), *spelled[1:])

    def check(self, options: O, inputs: Types, outs: Types) -> O:
        """The options in their one spelling, or an error. Checking them again changes nothing."""
        return options

    def keeps_type(self, options: O, name: str) -> bool:
        """Whether autocast leaves an input alone, although the operator `autocasts`."""
        return False

    def check_values(self, options: O, inputs: Arrays, read: Callable[[str], Array | None]) -> None:
        """What types do not tell. ``read`` gives an input's values by name, if they are at hand."""

    def check_traced(self, options: O, traced: Sequence[str]) -> None:
        """Refuses a call that `unchecked` cannot make safe, if the named inputs are traced."""

    def unchecked(self, options: O) -> O:
        """For a compiled program, which cannot raise: other options, if these leave a check to run time."""
        return options

    @abstractmethod
    def result_types(self, options: O, inputs: Types) -> Sequence[ArrayType]: ...

    def batch_axes(self, options: O, first: Shape) -> int:
        return len(options.window.split(first)[0])

    def batched_inputs(self, options: O, ranks: Sequence[int | None]) -> tuple[str, ...]:
        """`batched`, if that depends on how many axes the inputs have."""
        return self.batched

    def with_batch(self, options: O, change: Callable[[Shape], Shape]) -> O:
        """For arrays whose batch axes have changed so."""
        return options

    def portable(self, lib: Library, options: O, inputs: Arrays, outs: Arrays) -> Arrays:
        """The results by the library's own operators: for a device with no backend, and for export."""
        raise BackendError(f"{self.name} runs only on patchfold's own backends")

    def needs(self, options: O, needed: Sequence[bool]) -> tuple[str, ...]:
        """`saved`, if that depends on the options or on which inputs are differentiated."""
        return self.saved

    def adjoint(self, options: O, inputs: Types) -> tuple[str, Any] | None:
        """An operator's name and options, if its call on the result's gradient is all of `gradients`."""
        return None

    @abstractmethod
    def tangents(self, lib: Library, options: O, inputs: Arrays, tangents: Arrays) -> Arrays:
        """Forward mode; None is zero. An input that is not `saved` has only a shape and a type."""

    @abstractmethod
    def gradients(
        self, lib: Library, options: O, inputs: Arrays, needed: Sequence[bool], gradients: Arrays
    ) -> Arrays:
        """Reverse mode, from the results' gradients to the inputs'; otherwise as `tangents`."""


class CompiledOperator(Operator[O]):
    """An operator that has kernels of its own."""

    @abstractmethod
    def compile(self, options: O, backend: str, signatures: Signatures) -> Launch:
        """For its inputs and then its results. The launch should have nothing left to refuse."""

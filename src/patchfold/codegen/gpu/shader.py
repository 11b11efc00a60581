"""The printer for GLSL ES, which has no pointers and nothing narrower than a 32-bit word."""

import contextlib
from collections.abc import Iterator, Sequence

from patchfold.codegen.gpu.builder import Address, Buffer, KernelBuilder
from patchfold.codegen.gpu.dialects import GLSL, UNIT_NAMES
from patchfold.codegen.values import BOOL, F32, I32, U32, Condition, Kind, Value, Variable


class ShaderBuilder(KernelBuilder):
    """Each buffer is an array of the widest unit in which it is accessed; words are picked out of that."""

    narrows_halves = False  # The rounding of packHalf2x16 is the driver's choice.

    def __init__(self, block: int, bodies: int = 1) -> None:
        """A round of an innermost loop holds so many ``bodies``, for drivers that limit the rounds."""
        super().__init__(GLSL, I32, block)
        self._bodies, self._loops_opened = bodies, 0
        self._units: dict[str, int] = {}

    def finish(self, buffers: Sequence[Buffer]) -> str:
        self._buffers = buffers
        return super().finish(buffers)

    def _fields(self, buffer: Buffer) -> dict[str, object]:
        name, size = buffer.name, self._units.get(buffer.name, 4)
        return {
            "name": name,
            "binding": self._buffers.index(buffer),
            "readonly": "" if buffer.written else "readonly ",
            "unit": UNIT_NAMES[size],
            "word": f"{name}[at]" if size == 4 else f"{name}[(at) / {size // 4}u][(at) % {size // 4}u]",
        }

    def declared(self, kind: Kind) -> str:
        """``precise`` forbids fusing and reordering, where the driver knows the word."""
        return "precise " * (kind in (F32, BOOL)) + self.type_name(kind)

    def variable(self, initial: Value) -> Variable:
        """A sum starts from a zero that the compiler cannot see, or it would not clear a -0."""
        if initial.kind == F32:
            initial = (initial.bits_as(U32) | (Value(self, "first_thread", I32) >> 31).to(U32)).bits_as(F32)
        return super().variable(initial)

    def operate(self, symbol: str, left: Value, right: Value) -> Value:
        if (
            left is right and left.kind == F32 and symbol in ("==", "!=")
        ):  # A compiler may assume that nothing is NaN.
            magnitude = left.bits_as(U32) & 0x7FFF_FFFF
            return magnitude <= 0x7F80_0000 if symbol == "==" else magnitude > 0x7F80_0000
        return super().operate(symbol, left, right)

    @contextlib.contextmanager
    def counted(self, start: Value, stop: Value, step: Value) -> Iterator[Value]:
        self._loops_opened += 1
        opened = self._loops_opened
        with super().counted(start, stop, step) as counter:
            first = len(self._lines)
            with self._block("") if self._bodies > 1 else contextlib.nullcontext():
                yield counter
            body = self._lines[first:]
            for _ in range(self._bodies - 1 if opened == self._loops_opened else 0):
                self.line(f"if (({counter.handle} += {step.handle}) >= {stop.handle}) break;")
                self._lines += body

    def _byte(self, buffer: Buffer, address: Address) -> Value:
        return (Value(self, f"{buffer.name}_origin", I32) + address.whole * buffer.itemsize).to(U32)

    def _place(self, buffer: Buffer, address: Address, size: int) -> str:
        byte = self._byte(buffer, address)
        if size > 4:
            assert self._units.setdefault(buffer.name, size) == size
            return f"{buffer.name}[{(byte // size).handle}]"
        word = f"{buffer.name}_word({(byte >> 2).handle})"
        return (
            word if size == 4 else f"bitfieldExtract({word}, {((byte & 3) * 8).to(I32).handle}, {8 * size})"
        )

    def load(
        self,
        buffer: Buffer,
        address: Address,
        count: int = 1,
        guard: Condition = True,
        otherwise: Sequence[Value] = (),
    ) -> list[Value]:
        """Shader compilers make a guarded load a branch, and wait for each. So it reads element 0 instead."""
        if not isinstance(guard, Value):
            return super().load(buffer, address, count, guard, otherwise)
        words = super().load(buffer, Address(self.select(guard, address.whole, 0)), count)
        others = otherwise or [self.constant(0, U32)] * len(words)
        return [self.select(guard, word, other) for word, other in zip(words, others, strict=True)]

    def store(
        self,
        buffer: Buffer,
        address: Address,
        words: Sequence[Value],
        guard: Condition,
        streaming: bool = False,
        count: int = 1,
    ) -> None:
        with self.when(guard):
            self._store(buffer, address, words, count)

    def _store(self, buffer: Buffer, address: Address, words: Sequence[Value], count: int) -> None:
        size = count * buffer.itemsize
        if size > 4 and self._units.get(buffer.name, size) != size:  # an element at the end of a wider result
            first = self._byte(buffer, address) >> 2
            for at, word in enumerate(words):
                self.line(f"{buffer.name}_word({(first + at).handle}) = {word.handle};")
            return
        if size >= 4:
            super().store(buffer, address, words, True, count=count)
            return
        # Part of a word, at the end of the result; the plan gives the rest of it to this same thread.
        place, bit = self._place(buffer, address, 4), ((self._byte(buffer, address) & 3) * 8).to(I32)
        self.line(f"{place} = bitfieldInsert({place}, {words[0].handle}, {bit.handle}, {8 * size});")

"""Print a kernel as C-like source, one statement per operation, reusing common subexpressions."""

import contextlib
import itertools
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from patchfold.codegen.gpu.dialects import ENTRY, TYPE_NAMES, UNIT_NAMES, Dialect
from patchfold.codegen.values import (
    BOOL,
    COMPARISONS,
    F32,
    I32,
    U32,
    U64,
    Builder,
    Condition,
    Index,
    Kind,
    Number,
    Value,
    Variable,
    total,
)

_LOGICAL = {"&": "&&", "|": "||", "^": "!="}
_COMPONENTS = "xyzw"
_POINTER = Kind("uint", 0)


class Buffer(NamedTuple):
    """Indices count elements of ``itemsize`` bytes from the problem's element 0."""

    name: str
    itemsize: int
    written: bool = False
    tile: str = ""  # the pointer to it, if it is a part in a block's shared memory

    @property
    def const(self) -> str:
        return "" if self.written else "const "


class Address(NamedTuple):
    """A base index plus offsets, in elements. Addresses with the same base share a pointer."""

    start: Index
    moves: tuple[tuple[int, Index], ...] = ()  # a number of steps, and their stride

    def moved(self, steps: int, stride: Index = 1) -> "Address":
        return Address(self.start, (*self.moves, (steps, stride))) if steps else self

    def plus(self, other: "Address") -> "Address":
        return Address(self.start + other.start, (*self.moves, *other.moves))

    @property
    def whole(self) -> Index:
        return total([self.start, *(steps * stride for steps, stride in self.moves)])


class _Variable:
    def __init__(self, b: "KernelBuilder", initial: Value) -> None:
        self.b, self.like, self.name = b, initial, b.fresh("sum")
        b.line(f"{b.declared(initial.kind)} {self.name} = {initial.handle};")

    def get(self) -> Value:
        return self.b.define(self.name, self.like.kind, shared=False)

    def set(self, value: Number) -> None:
        self.b.line(f"{self.name} = {self.b.value(value, self.like).handle};")


class SharedWords(NamedTuple):
    """An array in a block's shared memory."""

    b: "KernelBuilder"
    name: str

    def get(self, index: Value) -> Value:
        return self.b.define(f"{self.name}[{index.handle}]", U32, shared=False)

    def set(self, index: Value, word: Value) -> None:
        self.b.line(f"{self.name}[{index.handle}] = {word.handle};")


class KernelBuilder(Builder):
    widens_halves = narrows_halves = True

    def __init__(self, dialect: Dialect, index: Kind, block: int, least_blocks: int = 0) -> None:
        self.dialect, self.index, self.block, self.least_blocks = dialect, index, block, least_blocks
        self.kinds: set[Kind] = set()
        self.unroll_loops: int | None = 1  # the unroll factor of the next loops; None leaves it free
        self._lines: list[str] = []
        self._scopes: list[dict[tuple[str, Kind], Value]] = [{}]
        self._numbers = itertools.count()
        self._tables: dict[tuple[int, ...], str] = {}
        self._runtime_args, self._attributes = 0, ""

    def finish(self, buffers: Sequence[Buffer]) -> str:
        dialect = self.dialect
        fields = [self._fields(buffer) for buffer in buffers]
        declarations = ["  " + dialect.declaration.format(**entry) for entry in fields if dialect.declaration]
        tables = "".join(
            f"{dialect.table_space} int {name}[] = {{{', '.join(map(str, table))}}};\n"
            for table, name in self._tables.items()
        )
        return (dialect.prelude + tables) + dialect.kernel.format(
            entry=ENTRY,
            attributes=self._attributes,
            block=self.block,
            least_blocks=self.least_blocks,
            buffers="".join(dialect.buffer.format(**entry) for entry in fields),
            index=TYPE_NAMES[self.index],
            count=max(self._runtime_args, 1),
            body="\n".join(declarations + self._lines),
        )

    def _fields(self, buffer: Buffer) -> dict[str, object]:
        """For the dialect's declaration of a buffer."""
        return {"name": buffer.name, "const": buffer.const}

    def line(self, text: str) -> None:
        self._lines.append("  " * len(self._scopes) + text)

    def fresh(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    def declared(self, kind: Kind) -> str:
        """How a variable of this kind is declared."""
        return self.type_name(kind)

    def type_name(self, kind: Kind) -> str:
        self.kinds.add(kind)
        return TYPE_NAMES[kind]

    def define(
        self, expression: str, kind: Kind, stem: str = "v", shared: bool = True, type_name: str = ""
    ) -> Value:
        known = next((scope[expression, kind] for scope in self._scopes if (expression, kind) in scope), None)
        if known is not None:
            return known
        value = Value(self, self.fresh(stem), kind)
        self.line(f"{type_name or self.declared(kind)} {value.handle} = {expression};")
        if shared:
            self._scopes[-1][expression, kind] = value
        return value

    def runtime_arg(self, position: int, name: str) -> Value:
        self._runtime_args = max(self._runtime_args, position + 1)
        return self.define(f"late.at[{position}]", self.index, f"{name}_")

    def thread(self) -> Value:
        expression = self.dialect.thread.format(index=TYPE_NAMES[self.index], block=self.block)
        return self.define(expression, self.index, "thread")

    def block_number(self) -> Value:
        return self.define(self._cast(self.dialect.block_number, self.index), self.index, "block")

    def lane(self) -> Value:
        return self.define(self._cast(self.dialect.lane, self.index), self.index, "lane")

    def shared(self, count: int, size: int = 4) -> "SharedWords":
        """Declare shared memory, in units of ``size`` bytes. Not inside a branch or a loop."""
        self._attributes, name = self.dialect.whole_block.format(block=self.block), self.fresh("shared")
        self.line(self.dialect.shared.format(name=name, count=count, unit=UNIT_NAMES[size]))
        return SharedWords(self, name)

    def tile(self, like: Buffer, chunks: int) -> Buffer:
        """Shared memory, of so many times 16 bytes."""
        pointer = f"({self.dialect.shared_space}char*){self.shared(chunks, 16).name}"
        return like._replace(written=True, tile=pointer)

    def moved(self, tile: Buffer, elements: Index) -> Buffer:
        return tile._replace(tile=self._pointer(tile, Address(elements))[0])

    def barrier(self) -> None:
        """Every thread of the block must come here."""
        self.line(self.dialect.barrier)

    def _cast(self, text: str, kind: Kind) -> str:
        return self.dialect.cast.format(type=self.type_name(kind), value=text)

    def constant(self, number: float, kind: Kind, lanes: int = 1) -> Value:
        if kind == BOOL:
            return Value(self, "true" if number else "false", kind)
        if kind.family == "float":  # by its bits, which every language reads exactly
            bits = int.from_bytes(struct.pack("<f" if kind == F32 else "<d", number), "little")
            return self.constant(bits, kind._replace(family="uint")).bits_as(kind)
        if kind == I32 and abs(number) < 2**31:
            return Value(self, str(int(number)) if number >= 0 else f"({int(number)})", kind)
        literal = f"{int(number) % 2**kind.bits}u{'l' * (kind.bits == 64)}"
        return Value(self, literal if kind == U32 else self._cast(literal, kind), kind)

    def operate(self, symbol: str, left: Value, right: Value) -> Value:
        kind, a, b = left.kind, left.handle, right.handle
        if symbol in COMPARISONS or kind == BOOL:
            return self.define(f"{a} {_LOGICAL.get(symbol, symbol)} {b}", BOOL)
        if kind.family == "int" and symbol in ("+", "-", "*", "<<", "//", "%"):
            # Unsigned, so that overflow wraps and division needs no sign correction.
            a, b = (self._cast(text, kind._replace(family="uint")) for text in (a, b))
            return self.define(self._cast(f"({a} {symbol[0] if symbol == '//' else symbol} {b})", kind), kind)
        return self.define(f"{a} {'/' if symbol == '//' else symbol} {b}", kind)

    def choose(self, condition: Value, yes: Value, no: Value) -> Value:
        return self.define(f"{condition.handle} ? {yes.handle} : {no.handle}", yes.kind)

    def divide_unless(self, skipped: Value, dividend: Value, divisor: Value) -> Value:
        """A zero on either side would send the whole warp through the division's slow path."""
        sides = (self.select(skipped, 1, side) for side in (dividend, divisor))
        return super().divide_unless(skipped, *sides)

    def divide_moderate(self, skipped: Value, dividend: Value, divisor: Value) -> Value:
        """Quotients with one divisor share its reciprocal.

        One correction by the exact remainder rounds each correctly (Brisebarre, Muller and Raina, 2004).
        """
        inverse = self.value(1, divisor) / self.select(divisor.equals(0), 1, divisor)
        rough = dividend * inverse
        rest = self.define(f"fma(-{rough.handle}, {divisor.handle}, {dividend.handle})", rough.kind)
        return self.define(f"fma({rest.handle}, {inverse.handle}, {rough.handle})", rough.kind)

    def convert(self, value: Value, kind: Kind) -> Value:
        return self.define(self._cast(value.handle, kind), kind)

    def reinterpret(self, value: Value, kind: Kind) -> Value:
        pattern = self.dialect.bitcasts.get((value.kind, kind))
        return self.define(pattern.format(value.handle), kind) if pattern else self.convert(value, kind)

    def rint(self, value: Value) -> Value:
        return self.call("rint", value.kind, value)

    def call(self, function: str, kind: Kind, *arguments: Value) -> Value:
        """One of the dialect's functions."""
        return self.define(
            self.dialect.functions[function].format(*(each.handle for each in arguments)), kind
        )

    def look_up(self, table: tuple[int, ...], at: Index) -> Value:
        name = self._tables.setdefault(table, f"table{len(self._tables)}")
        return self.define(f"{name}[{self.value(at).handle}]", I32).to(self.index)

    def sqrt(self, value: Value) -> Value:
        return self.define(f"sqrt({value.handle})", value.kind)

    def popcount(self, word: Value) -> Value:
        return self.call("popcount", U32, word)

    def fma(self, left: Value, right: Value, addend: Value) -> Value:
        return self.define(f"fma({left.handle}, {right.handle}, {addend.handle})", left.kind)

    def fma_if(self, condition: Condition, left: Value, right: Value, addend: Value) -> Value:
        if isinstance(condition, Value) and left.kind == F32 and "fma_if" in self.dialect.functions:
            return self.call("fma_if", F32, condition, left, right, addend)
        return super().fma_if(condition, left, right, addend)

    def exp(self, value: Value) -> Value:
        return (
            self.call("exp", F32, value)
            if value.kind == F32
            else self.define(f"exp({value.handle})", value.kind)
        )

    def at_most(self, value: Value, limit: float) -> Value:
        if value.kind == F32 and "at_most" in self.dialect.functions:
            return self.call("at_most", F32, value, self.value(limit, value))
        return super().at_most(value, limit)

    def larger(self, left: Value, right: Value) -> Value:
        return self.define(f"fmax({left.handle}, {right.handle})", left.kind)

    def mul_hi(self, left: Value, right: Value) -> Value:
        return self.call("mul_hi", U32, left, right)

    def half_to_float(self, bits: Value) -> Value:
        return self.define(f"half_to_float({bits.handle})", F32)

    def float_to_half(self, value: Value) -> Value:
        return self.define(f"float_to_half({value.handle})", U32)

    def variable(self, initial: Value) -> Variable:
        return _Variable(self, initial)

    @contextlib.contextmanager
    def _block(self, header: str) -> Iterator[None]:
        self.line(header + " {")
        self._scopes.append({})
        yield
        self._scopes.pop()
        self.line("}")

    def when(self, condition: Condition) -> contextlib.AbstractContextManager[None]:
        if condition is True:
            return contextlib.nullcontext()
        return self._block(f"if ({condition.handle if isinstance(condition, Value) else 'false'})")

    @contextlib.contextmanager
    def counted(self, start: Value, stop: Value, step: Value) -> Iterator[Value]:
        name = self.fresh("i")
        if self.unroll_loops and self.dialect.unroll:
            self.line(self.dialect.unroll.format(rounds=self.unroll_loops))
        first = f"{self.type_name(start.kind)} {name} = {start.handle}"
        with self._block(f"for ({first}; {name} < {stop.handle}; {name} += {step.handle})"):
            yield Value(self, name, start.kind)

    def _qualifiers(self, buffer: Buffer) -> str:
        return self.dialect.shared_space if buffer.tile else self.dialect.address_space + buffer.const

    def _pointer(self, buffer: Buffer, address: Address) -> tuple[str, int]:
        """A pointer that other accesses may share, and the bytes beyond it.

        Indices wrap and pointers do not, so a compiler could not find it by itself.
        """
        pointer, beyond, wide = buffer.tile or buffer.name, 0, "" if buffer.tile else "(int64)"
        type_name = f"{self._qualifiers(buffer)}char*"
        for steps, stride in [(1, self.value(address.start)), *address.moves]:
            if isinstance(stride, Value):
                moved = f"{pointer} + {wide}{stride.handle} * {steps * buffer.itemsize}"
                pointer = self.define(moved, _POINTER, "at", type_name=type_name).handle
            else:
                beyond += steps * stride * buffer.itemsize
        return pointer, beyond

    def _place(self, buffer: Buffer, address: Address, size: int) -> str:
        pointer, beyond = self._pointer(buffer, address)
        return f"*({self._qualifiers(buffer)}{UNIT_NAMES[size]}*)({pointer} + {beyond})"

    def _unit(self, words: Sequence[Value], size: int) -> str:
        if size <= 4:
            return self.dialect.cast.format(type=UNIT_NAMES[size], value=words[0].handle)
        return self.dialect.vector.format(unit=UNIT_NAMES[size], words=", ".join(w.handle for w in words))

    def load(
        self,
        buffer: Buffer,
        address: Address,
        count: int = 1,
        guard: Condition = True,
        otherwise: Sequence[Value] = (),
    ) -> list[Value]:
        """The 32-bit words of ``count`` elements, in one aligned access; a short one is zero-extended."""
        size, name = count * buffer.itemsize, self.fresh(buffer.name)
        place, held = self._place(buffer, address, size), max(size, 4)
        if isinstance(guard, Value):
            fallback = self._unit(otherwise or [self.constant(0, U32)] * (held // 4), held)
            self.line(f"{UNIT_NAMES[held]} {name} = {fallback};")
            self.line(f"if ({guard.handle}) {name} = {place};")
        else:
            self.line(f"{UNIT_NAMES[held]} {name} = {place};")
        return self._words(name, held)

    def load_constant(self, buffer: Buffer, address: Address, count: int, guard: Condition) -> list[Value]:
        """As `load`, of memory that the kernel never writes. The same access is not repeated."""
        size = count * buffer.itemsize
        place, held = self._place(buffer, address, size), max(size, 4)
        if isinstance(guard, Value):
            place = f"{guard.handle} ? {place} : {self._unit([self.constant(0, U32)] * (held // 4), held)}"
        return self._words(self.define(place, U32, buffer.name, type_name=UNIT_NAMES[held]).handle, held)

    def _words(self, name: str, size: int) -> list[Value]:
        return [Value(self, f"{name}.{part}" if size > 4 else name, U32) for part in _COMPONENTS[: size // 4]]

    def fetch(self, buffer: Buffer, tile: Buffer, chunks: Sequence[tuple[Index, Index, Condition]]) -> None:
        """Copy 16 bytes from each first index to the second, if the condition holds; all at the same time."""
        count = 16 // buffer.itemsize
        if not self.dialect.fetch:
            loaded = [self.load(buffer, Address(start), count, guard) for start, _, guard in chunks]
            for words, (_, place, guard) in zip(loaded, chunks, strict=True):
                self.store(tile, Address(place), words, guard, count=count)
            return
        for start, place, guard in chunks:
            source, target = self._place(buffer, Address(start), 16), self._place(tile, Address(place), 16)
            with self.when(guard):
                self.line(self.dialect.fetch.format(memory=source, tile=target))
        self.line(self.dialect.fetched)

    def read_ahead(self, buffer: Buffer, start: Value, size: Value) -> None:
        """Both count bytes."""
        memory = f"{buffer.name} + {start.handle}"
        self.line(self.dialect.read_ahead.format(memory=memory, size=size.to(U32).handle))

    def store(
        self,
        buffer: Buffer,
        address: Address,
        words: Sequence[Value],
        guard: Condition,
        streaming: bool = False,
        count: int = 1,
    ) -> None:
        size = count * buffer.itemsize
        pattern = self.dialect.streaming_store if streaming else "{place} = {value};"
        place = self._place(buffer, address, size)
        with self.when(guard):
            self.line(pattern.format(place=place, value=self._unit(words, size)))


def elements_of(words: Sequence[Value], itemsize: int, count: int) -> list[Value]:
    """The stored bits of each element of up to eight bytes."""
    if itemsize == 8:
        return [low.to(U64) | (high.to(U64) << 32) for low, high in zip(words[::2], words[1::2], strict=True)]
    if itemsize == 4 or count == 1:
        return list(words)
    bits, per_word = 8 * itemsize, 4 // itemsize
    return [(words[at // per_word] >> (at % per_word * bits)) & (2**bits - 1) for at in range(count)]


def words_of(elements: Sequence[Value], itemsize: int) -> list[Value]:
    """The inverse of `elements_of`."""
    if itemsize == 8:
        return [half.to(U32) for element in elements for half in (element, element >> 32)]
    words, per_word = [], 4 // itemsize
    for start in range(0, len(elements), per_word):
        word, *rest = elements[start : start + per_word]
        for at, element in enumerate(rest, 1):
            word = word | (element << (8 * itemsize * at))
        words.append(word)
    return words

"""The `Builder` that emits LLVM IR. Values are SIMD vectors, and addresses behave as integers."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from llvmlite import ir

from patchfold.codegen.cpu.exponential import exponential
from patchfold.codegen.cpu.target import Target
from patchfold.codegen.values import (
    BOOL,
    COMPARISONS,
    F32,
    I32,
    I64,
    U16,
    U32,
    Builder,
    Condition,
    Index,
    Kind,
    Number,
    Value,
)

ENTRY = "kernel"

_HALF = Kind("float", 16)
_FLOAT_TYPES = {16: ir.HalfType(), 32: ir.FloatType(), 64: ir.DoubleType()}
_FLOAT_OPERATIONS = {"+": "fadd", "-": "fsub", "*": "fmul", "/": "fdiv"}
_INTEGER_OPERATIONS = {
    **{"+": "add", "-": "sub", "*": "mul", "//": "udiv", "%": "urem"},
    **{"&": "and_", "|": "or_", "^": "xor", "<<": "shl", ">>": "lshr"},
}
_SIGNED_OPERATIONS = {"//": "sdiv", "%": "srem", ">>": "ashr"}


def _type(kind: Kind, lanes: int = 1) -> Any:
    element = _FLOAT_TYPES[kind.bits] if kind.family == "float" else ir.IntType(kind.bits)
    return element if lanes == 1 else ir.VectorType(element, lanes)


def _is_pointer(value: Value) -> bool:
    return isinstance(value.handle.type, ir.PointerType)


class _Variable:
    def __init__(self, b: "VectorBuilder", initial: Value) -> None:
        self.b, self.like = b, initial
        self.slot = b.prologue.alloca(_type(initial.kind, initial.lanes))
        self.set(initial)

    def get(self) -> Value:
        return Value(self.b, self.b.code.load(self.slot), self.like.kind, self.like.lanes)

    def set(self, value: Number) -> None:
        self.b.code.store(self.b.number(self.b.value(value, self.like)).handle, self.slot)


class VectorBuilder(Builder):
    """Builds ``void kernel(i64, ...)``."""

    index = I64

    def __init__(self, target: Target, parameters: int) -> None:
        self.target = target
        self.widens_halves = self.narrows_halves = target.converts_halves
        self.module = ir.Module()
        self.module.triple = target.triple
        function = ir.Function(self.module, ir.FunctionType(ir.VoidType(), [_type(I64)] * parameters), ENTRY)
        function.attributes.add("nounwind")
        self.parameters = [Value(self, argument, I64) for argument in function.args]
        self.prologue = ir.IRBuilder(function.append_basic_block("variables"))
        self.code = ir.IRBuilder(function.append_basic_block("start"))
        self._start = self.code.block
        self._tables: dict[tuple[int, ...], Any] = {}

    def finish(self) -> str:
        self.code.ret_void()
        self.prologue.branch(self._start)
        # llvmlite cannot spell these. They keep short loops from becoming library calls, and LLVM from
        # halving 512-bit vectors.
        attributes = f'nounwind "no-builtins" "min-legal-vector-width"="{8 * self.target.vector_bytes}"'
        return str(self.module).replace("nounwind", attributes, 1)

    def lanes_of(self, itemsize: int) -> int:
        """How many elements fill a vector register."""
        return max(1, self.target.vector_bytes // itemsize)

    def constant(self, number: float, kind: Kind, lanes: int = 1) -> Value:
        scalar = float(number) if kind.family == "float" else int(number)
        return self._literal([scalar] * lanes, kind)

    def lane_numbers(self, kind: Kind, lanes: int) -> Value:
        return self._literal(list(range(lanes)), kind)

    def _literal(self, numbers: Sequence[float], kind: Kind) -> Value:
        lanes = len(numbers)
        return Value(self, ir.Constant(_type(kind, lanes), numbers if lanes > 1 else numbers[0]), kind, lanes)

    def pointer(self, address: Value) -> Value:
        """The same number, marked as an address. LLVM only simplifies the addressing of loops if it is."""
        return Value(self, self._pointer(address, ir.IntType(8)), I64)

    def number(self, value: Value) -> Value:
        return Value(self, self.code.ptrtoint(value.handle, _type(I64)), I64) if _is_pointer(value) else value

    def operate(self, symbol: str, left: Value, right: Value) -> Value:
        if symbol == "+" and _is_pointer(right):
            left, right = right, left
        if symbol in "+-" and _is_pointer(left) and not _is_pointer(right):
            return Value(self, self.code.gep(left.handle, [(right if symbol == "+" else -right).handle]), I64)
        left, right, family = self.number(left), self.number(right), left.kind.family
        if symbol in COMPARISONS:
            if family == "float":
                compare = self.code.fcmp_unordered if symbol == "!=" else self.code.fcmp_ordered
            else:
                compare = self.code.icmp_signed if family == "int" else self.code.icmp_unsigned
            return Value(self, compare(symbol, left.handle, right.handle), BOOL, left.lanes)
        name = (_FLOAT_OPERATIONS if family == "float" else _INTEGER_OPERATIONS)[symbol]
        # LLVM will not strength-reduce a loop whose addresses derive from an unsigned division by a variable.
        if family == "int" and (symbol == ">>" or not isinstance(right.handle, ir.Constant)):
            name = _SIGNED_OPERATIONS.get(symbol, name)
        return Value(self, getattr(self.code, name)(left.handle, right.handle), left.kind, left.lanes)

    def choose(self, condition: Value, yes: Value, no: Value) -> Value:
        yes, no = self.number(yes), self.number(no)
        return Value(self, self.code.select(condition.handle, yes.handle, no.handle), yes.kind, yes.lanes)

    def convert(self, value: Value, kind: Kind) -> Value:
        value, old = self.number(value), value.kind
        if old.family == "float" and kind.family == "float":
            name = "fpext" if kind.bits > old.bits else "fptrunc"
        elif old.family == "float":
            name = "fptosi" if kind.family == "int" else "fptoui"
        elif kind.family == "float":
            name = "sitofp" if old.family == "int" else "uitofp"
        else:
            name = "trunc" if kind.bits <= old.bits else "sext" if old.family == "int" else "zext"
        converted = getattr(self.code, name)(value.handle, _type(kind, value.lanes))
        return Value(self, converted, kind, value.lanes)

    def reinterpret(self, value: Value, kind: Kind) -> Value:
        lanes = value.lanes * value.kind.bits // kind.bits
        return Value(self, self.code.bitcast(value.handle, _type(kind, lanes)), kind, lanes)

    def rint(self, value: Value) -> Value:
        if self.target.vector_bytes > 16:
            name = f"llvm.roundeven.{f'v{value.lanes}' * (value.lanes > 1)}f{value.kind.bits}"
            return Value(self, self._call(name, value.handle.type, value.handle), value.kind, value.lanes)
        # SSE2 has no such instruction. From this size on floats are whole, so adding it rounds.
        whole_from = 2.0 ** (23 if value.kind == F32 else 52)
        shift = self.select(value < 0, self.value(-whole_from, value), whole_from)
        return self.select((value < whole_from) & (value > -whole_from), value + shift - shift, value)

    def look_up(self, table: tuple[int, ...], at: Index) -> Value:
        if table not in self._tables:
            content = ir.Constant(ir.ArrayType(_type(I32), len(table)), table)
            variable = ir.GlobalVariable(self.module, content.type, f"table{len(self._tables)}")
            variable.initializer, variable.global_constant, variable.linkage = content, True, "private"
            self._tables[table] = variable
        first = Value(self, self.code.ptrtoint(self._tables[table], _type(I64)), I64)
        return self.load(first + at * 4, I32).to(I64)

    def sqrt(self, value: Value) -> Value:
        name = f"llvm.sqrt.{f'v{value.lanes}' * (value.lanes > 1)}f{value.kind.bits}"
        return Value(self, self._call(name, value.handle.type, value.handle), value.kind, value.lanes)

    def popcount(self, word: Value) -> Value:
        return Value(self, self.code.ctpop(word.handle), word.kind)

    def fma(self, left: Value, right: Value, addend: Value) -> Value:
        name = f"llvm.fmuladd.{f'v{left.lanes}' * (left.lanes > 1)}f{left.kind.bits}"
        fused = self._call(name, left.handle.type, left.handle, right.handle, addend.handle)
        return Value(self, fused, left.kind, left.lanes)

    def exp(self, value: Value) -> Value:
        return exponential(self, value)

    def half_to_float(self, bits: Value) -> Value:
        return bits.to(U16).bits_as(_HALF).to(F32)

    def float_to_half(self, value: Value) -> Value:
        return value.to(_HALF).bits_as(U16).to(U32)

    def variable(self, initial: Value) -> _Variable:
        return _Variable(self, initial)

    @contextlib.contextmanager
    def when(self, condition: Condition, likely: bool | None = None) -> Iterator[None]:
        if condition is True:
            yield
            return
        test = condition if isinstance(condition, Value) else self.constant(condition, BOOL)
        body, end = self.code.append_basic_block("then"), self.code.append_basic_block("endif")
        branch = self.code.cbranch(test.handle, body, end)
        if likely is not None:
            branch.set_weights([99, 1] if likely else [1, 99])
        self.code.position_at_end(body)
        yield
        self.code.branch(end)
        self.code.position_at_end(end)

    def either(self, condition: Value, likely: bool | None = None) -> Any:
        """``with b.either(condition) as (yes, no)``, and then a ``with`` block for each."""
        return self.code.if_else(condition.handle, likely=likely)

    @contextlib.contextmanager
    def counted(self, start: Value, stop: Value, step: Value) -> Iterator[Value]:
        start, stop = self.number(start), self.number(stop)
        before, body, end = self.code.block, *map(self.code.append_basic_block, ("loop", "endloop"))
        self.code.cbranch((start < stop).handle, body, end)
        self.code.position_at_end(body)
        counter = self.code.phi(start.handle.type)
        counter.add_incoming(start.handle, before)
        yield Value(self, self._opaque(counter) if self.target.quick else counter, start.kind)
        following = self.code.add(counter, step.handle, flags=["nsw"])
        counter.add_incoming(following, self.code.block)
        self.code.cbranch(self.code.icmp_signed("<", following, stop.handle), body, end)
        self.code.position_at_end(end)

    def _opaque(self, counter: Any) -> Any:
        """The same number, hidden from loop strength reduction, which takes most of LLVM's time otherwise."""
        return self.code.asm(ir.FunctionType(counter.type, [counter.type]), "", "=r,0", [counter], False)

    def spread(self, value: Value, lanes: int) -> Value:
        return value if value.lanes == lanes else self.shuffle([value], [0] * lanes)

    def shuffle(self, sources: Sequence[Value], picks: Sequence[int]) -> Value:
        """Lanes picked from the concatenation of equally long ``sources``."""
        kind, vectors = sources[0].kind, [self._as_vector(source) for source in sources]
        while len(vectors) > 2:
            vectors += vectors[-1:] * (len(vectors) % 2)
            both = range(2 * vectors[0].type.count)
            vectors = [self._shuffle(vectors[at], vectors[at + 1], both) for at in range(0, len(vectors), 2)]
        picked = self._shuffle(vectors[0], vectors[-1], picks)
        if len(picks) == 1:
            picked = self.code.extract_element(picked, ir.Constant(_type(I32), 0))
        return Value(self, picked, kind, len(picks))

    def interleave(self, vectors: Sequence[Value]) -> Value:
        count, lanes = len(vectors), vectors[0].lanes
        return self.shuffle(vectors, [at % count * lanes + at // count for at in range(count * lanes)])

    def pack(self, scalars: Sequence[Value]) -> Value:
        if len(scalars) == 1:
            return scalars[0]
        vector = ir.Constant(_type(scalars[0].kind, len(scalars)), ir.Undefined)
        for lane, scalar in enumerate(scalars):
            vector = self.code.insert_element(vector, scalar.handle, ir.Constant(_type(I32), lane))
        return Value(self, vector, scalars[0].kind, len(scalars))

    def unpack(self, value: Value) -> list[Value]:
        if value.lanes == 1:
            return [value]
        lanes = (ir.Constant(_type(I32), lane) for lane in range(value.lanes))
        return [Value(self, self.code.extract_element(value.handle, lane), value.kind) for lane in lanes]

    def _as_vector(self, value: Value) -> Any:
        handle = value.handle
        return handle if value.lanes > 1 else self.code.bitcast(handle, ir.VectorType(handle.type, 1))

    def _shuffle(self, first: Any, second: Any, picks: Sequence[int]) -> Any:
        mask = ir.Constant(ir.VectorType(_type(I32), len(picks)), list(picks))
        return self.code.shuffle_vector(first, second, mask)

    def _pointer(self, address: Index, pointee: Any) -> Any:
        address = self.value(address)
        cast = self.code.bitcast if _is_pointer(address) else self.code.inttoptr
        return cast(address.handle, pointee.as_pointer())

    def load(self, address: Index, kind: Kind, lanes: int = 1) -> Value:
        return Value(self, self.code.load(self._pointer(address, _type(kind, lanes)), align=1), kind, lanes)

    def store(self, address: Index, value: Value) -> None:
        self.code.store(value.handle, self._pointer(address, value.handle.type), align=1)

    def stream(self, address: Index, value: Value) -> None:
        """Store an aligned vector past the caches, which saves reading the line first."""
        value = value.bits_as(U32)
        pointer = self._pointer(address, value.handle.type)
        store = self.code.store(value.handle, pointer, align=value.lanes * value.kind.bits // 8)
        store.set_metadata("nontemporal", self.module.add_metadata([ir.Constant(_type(I32), 1)]))

    def store_where(self, address: Index, value: Value, mask: Value) -> None:
        """Some lanes of a vector of bytes. Only AVX-512 has an instruction for it."""
        pointer, alignment = self._pointer(address, value.handle.type), self.constant(1, I32).handle
        name = f"llvm.masked.store.v{value.lanes}i8.p0"
        self._call(name, ir.VoidType(), value.handle, pointer, alignment, mask.handle)

    def prefetch(self, address: Index, into_l1: bool = False) -> None:
        """From memory, L2 is mostly the better goal: L1 would hold one of its few buffers all the way."""
        into_l1 = into_l1 or self.target.prefetches_into_l1
        for_reading, level, data = (ir.Constant(_type(I32), flag) for flag in (0, 3 if into_l1 else 2, 1))
        self._call(
            "llvm.prefetch.p0", ir.VoidType(), self._pointer(address, ir.IntType(8)), for_reading, level, data
        )

    def _call(self, intrinsic: str, result: Any, *arguments: Any) -> Any:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.code.call(self.module.declare_intrinsic(intrinsic, fnty=signature), arguments)

    def call(self, function: Value, arguments: Sequence[Index], result: Kind | None = None) -> Any:
        """The C function at an address."""
        handles = [self.number(self.value(each)).handle for each in arguments]
        signature = ir.FunctionType(_type(result) if result else ir.VoidType(), [x.type for x in handles])
        returned = self.code.call(self._pointer(function, signature), handles)
        return result and Value(self, returned, result)

    def fetch_add(self, address: Index, amount: Index) -> Value:
        pointer = self._pointer(address, _type(I64))
        return Value(self, self.code.atomic_rmw("add", pointer, self.value(amount).handle, "monotonic"), I64)

    def float_controls(self) -> Value:
        """The register that says how this thread rounds, and whether it flushes subnormals."""
        if not self.target.is_x86:
            return Value(self, self._call("llvm.aarch64.get.fpcr", _type(I64)), I64)
        slot = self.variable(self.constant(0, U32))
        self._call("llvm.x86.sse.stmxcsr", ir.VoidType(), slot.slot)
        return slot.get().to(I64)

    def set_float_controls(self, controls: Value) -> None:
        if self.target.is_x86:
            self._call("llvm.x86.sse.ldmxcsr", ir.VoidType(), self.variable(controls.to(U32)).slot)
        else:
            self._call("llvm.aarch64.set.fpcr", ir.VoidType(), controls.handle)

    def fence(self) -> None:
        """Make streamed stores visible to other threads."""
        if self.target.is_x86:
            self._call("llvm.x86.sse.sfence", ir.VoidType())
        else:
            self.code.fence("seq_cst")

"""Emit vector loads, stores and loops over a run: any stride and byte order, never out of bounds."""

from collections.abc import Callable, Iterator
from typing import Any

from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.cpu.target import LINE
from patchfold.codegen.values import U8, Index, Kind, Value, floor_power_of_two
from patchfold.core import dtypes
from patchfold.core.dtypes import DType

# Up to this step, loading whole vectors and dropping lanes beats loading lane by lane.
SHUFFLED_STEPS = 4
# Vectors of a known run that are written out rather than looped over.
UNROLLED_VECTORS = 8


def bits_kind(dtype: DType) -> Kind:
    return Kind("uint", 8 * dtype.itemsize)


def load(b: VectorBuilder, address: Index, dtype: DType, lanes: int = 1, step: Index = 0) -> Value:
    """The bits of ``lanes`` elements that lie ``step`` bytes apart, in native order."""
    return _swapped(b, _load_bits(b, address, bits_kind(dtype), lanes, step), dtype)


def _load_bits(b: VectorBuilder, address: Index, kind: Kind, lanes: int, step: Index) -> Value:
    size = kind.bits // 8
    if lanes == 1 or (isinstance(step, int) and step == 0):
        return b.spread(b.load(address, kind), lanes)
    if isinstance(step, int) and step % size == 0:
        every = step // size
        if every == 1:
            return b.load(address, kind, lanes)
        if every == -1:
            return b.shuffle([b.load(address + (lanes - 1) * step, kind, lanes)], range(lanes)[::-1])
        if 1 < every <= SHUFFLED_STEPS and lanes % 2 == 0:
            # The second half is loaded early, so that it ends on the last element instead of past it.
            half, early = lanes // 2 * every, every - 1
            halves = [b.load(address + start * size, kind, half) for start in (0, half - early)]
            return b.shuffle(halves, [lane * every + early * (2 * lane >= lanes) for lane in range(lanes)])
    return b.pack([b.load(address + lane * step, kind) for lane in range(lanes)])


def store(b: VectorBuilder, address: Index, dtype: DType, bits: Value, step: Index = 0) -> None:
    bits = stored_bits(b, bits, dtype)
    if bits.lanes == 1 or is_dense(step, dtype.itemsize):
        b.store(address, bits)
    else:
        for lane, scalar in enumerate(b.unpack(bits)):
            b.store(address + lane * step, scalar)


def stored_bits(b: VectorBuilder, bits: Value, dtype: DType) -> Value:
    return _swapped(b, bits.to(bits_kind(dtype)), dtype)


def is_dense(step: Index, itemsize: int) -> bool:
    return isinstance(step, int) and step == itemsize


def _swapped(b: VectorBuilder, bits: Value, dtype: DType) -> Value:
    if dtype.isnative:
        return bits
    last = dtypes.part_type(dtype).itemsize - 1
    picks = [at ^ last for at in range(bits.lanes * dtype.itemsize)]
    return b.shuffle([bits.bits_as(U8)], picks).bits_as(bits.kind)


def cover(
    b: VectorBuilder,
    count: Index,
    lanes: int,
    body: Callable[[Index, int, Any], None],
    load_old: Callable[[Index, int], Any] = lambda start, width: None,
) -> None:
    """Emit ``body(start, width, load_old(start, width))`` over exactly ``count`` elements, with no masks.

        [ vector ][ vector ][ vector ]
                               [  last  ]

    The last vector overlaps its neighbour. ``load_old`` reads what the body will overwrite, and for the last
    vector does so first, so the shared lanes get the same value twice.
    """

    def vectors(width: int) -> None:
        last = count - width
        old = load_old(last, width)
        for start in b.loop(0, last, width, unroll=UNROLLED_VECTORS - 1):
            body(start, width, load_old(start, width))
        body(last, width, old)

    if isinstance(count, int):
        if count > 0:
            vectors(min(lanes, floor_power_of_two(count)))
    elif lanes == 1:
        for start in b.loop(0, count):
            body(start, 1, load_old(start, 1))
    else:
        with b.either(count >= lanes, likely=True) as (long, short):
            with long:
                vectors(lanes)
            # A quarter of the width each time keeps the code small; two lanes gain nothing over one.
            with short:
                cover(b, count, lanes // 4 if lanes >= 16 else 1, body, load_old)


def pieces(b: VectorBuilder, count: Index, length: int) -> Iterator[tuple[Index, Index]]:
    """Loop over the starts and counts of a run's pieces. A remainder joins the last, so none is short."""
    if isinstance(count, int) and count < 2 * length:
        yield 0, count
        return
    stop = b.maximum(count - length + 1, 1)
    for start in b.loop(0, stop, length):
        yield start, b.select(start + length < stop, length, count - start)


def fill(b: VectorBuilder, address: Index, size: Index, element: Value) -> None:
    """Fill scratch memory, up to a line past ``size`` bytes."""
    vector = b.spread(element, LINE * 8 // element.kind.bits)
    for offset in b.loop(0, size, LINE):
        b.store(address + offset, vector)

"""Code that sets a thread's floating-point controls: MXCSR on x86-64, FPCR on AArch64.

Each thread has its own, and starts with those of the thread that made it. XLA and
`torch.set_flush_denormal` set them to flush subnormals, and so can loading a library built with fast math.
"""

import contextlib
import ctypes
import functools
from collections.abc import Iterator

from patchfold.codegen.cpu import target
from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.devices.cpu import jit

# IEEE 754's defaults: round to nearest, keep subnormals, trap nothing.
_X86_STANDARD, _ARM_STANDARD = 0x1F80, 0
# The low bits of MXCSR control nothing; they record which exceptions have occurred.
_X86_RECORDS = 0x3F


def standard_bits(chosen: target.Target) -> int:
    return _X86_STANDARD if chosen.is_x86 else _ARM_STANDARD


@contextlib.contextmanager
def standard(b: VectorBuilder) -> Iterator[None]:
    """What is emitted inside runs under the standard controls, and the thread then gets its own back.

    Writing the register stalls the processor, so it is left alone if it is right.
    """
    wanted, found = standard_bits(b.target), b.float_controls()
    differs = ((found & ~_X86_RECORDS if b.target.is_x86 else found) ^ wanted) > 0
    with b.when(differs, likely=False):
        b.set_float_controls(b.value(wanted))
    yield
    with b.when(differs, likely=False):
        b.set_float_controls(found)


def exchange(bits: int | None = None) -> int:
    """Give this thread those controls, or else the standard ones, and return the ones that it had."""
    found = ctypes.c_int64()
    _exchanger().call(standard_bits(target.native()) if bits is None else bits, ctypes.addressof(found))
    return found.value


@functools.cache
def _exchanger() -> jit.Function:
    b = VectorBuilder(target.native(), 2)
    bits, found = b.parameters
    b.store(found, b.float_controls())
    b.set_float_controls(bits)
    return jit.Function(b.finish(), b.target, 2)

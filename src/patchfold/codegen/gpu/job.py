"""A GPU schedule with its launch configuration, and what a device can run."""

from typing import Any, NamedTuple

from patchfold.codegen.values import Kind

# What 32 bits count to, with room for the threads that fill the last block.
NARROW = 2**31 - 2**28


class GpuJob(NamedTuple):
    schedule: Any  # a named tuple with `buffers` and `emit(builder)`
    threads: int
    index_kind: Kind
    block: int
    least_blocks: int = 0  # that must fit on a multiprocessor together; 0 leaves it to the compiler
    loop_bodies: int = 1  # see `ShaderBuilder`


class Abilities(NamedTuple):
    """Of a device."""

    divides_exactly: bool = True  # a quotient of floats is correctly rounded
    shared_bytes: int = 48 * 2**10  # of a block; 0 unless a whole one runs together
    shader: bool = False  # no two threads may store to one 32-bit word, provided that the result is dense

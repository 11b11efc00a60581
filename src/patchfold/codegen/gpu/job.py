"""A GPU schedule with its launch configuration."""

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

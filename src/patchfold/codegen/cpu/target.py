"""Detect the processor, vector width and features that kernels are compiled for."""

import functools
import os
from typing import NamedTuple

import llvmlite.binding as llvm

from patchfold.core.errors import BackendError, one_of

LINE = 64  # bytes in a cache line
PAGE = 4096

# What PATCHFOLD_CPU may name: LLVM's processor for each level, and a feature that shows the host has it.
LEVELS = {"sse2": ("x86-64", "sse2"), "avx2": ("x86-64-v3", "avx2"), "avx512": ("x86-64-v4", "avx512bw")}


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    converts_halves: bool
    # Compile in under half the time, at the price of some slower short loops.
    quick: bool = False
    # Zen 5 has buffers enough to prefetch from memory straight into L1, which gains it about 5%.
    prefetches_into_l1: bool = False

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")


def x86(level: str, triple: str = "x86_64-unknown-linux-gnu") -> Target:
    return Target(
        triple, LEVELS[level][0], "", {"sse2": 16, "avx2": 32, "avx512": 64}[level], level != "sse2"
    )


@functools.cache
def native() -> Target:
    triple, features = llvm.get_process_triple(), _host_features()
    width = 64 if features.get("avx512bw") else 32 if features.get("avx2") else 16
    halves = bool(features.get("f16c")) or triple.startswith(("aarch64", "arm64"))
    cpu = llvm.get_host_cpu_name()
    return Target(triple, cpu, features.flatten(), width, halves, prefetches_into_l1=cpu == "znver5")


def current() -> Target:
    """The host, or the older level of it that PATCHFOLD_CPU names."""
    level = os.environ.get("PATCHFOLD_CPU") or "native"
    if level == "native":
        return native()
    if level not in runnable_levels():
        raise BackendError(
            f"PATCHFOLD_CPU={level!r} is not a level of this processor; "
            f"use {one_of(['native', *runnable_levels()])}"
        )
    return x86(level, native().triple)._replace(prefetches_into_l1=native().prefetches_into_l1)


def runnable_levels() -> list[str]:
    return [level for level, (_, feature) in LEVELS.items() if _host_features().get(feature)]


@functools.cache
def _host_features() -> "llvm.FeatureMap":
    try:
        return llvm.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot read them on every system.
        return llvm.FeatureMap()

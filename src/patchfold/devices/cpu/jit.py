"""From LLVM text to a function that Python can call."""

import contextlib
import ctypes
import functools
import itertools
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import llvmlite.binding as llvm

from patchfold.codegen.cpu.builder import ENTRY
from patchfold.codegen.cpu.target import Target
from patchfold.core import forking
from patchfold.devices import disk_cache

# The generators vectorise and unroll by themselves; LLVM doing so again only costs compile time.
_TUNING = {
    "loop_vectorization": False,
    "slp_vectorization": False,
    "loop_unrolling": False,
    "loop_interleaving": False,
}
_SPEED_LEVEL = 2
# JITLink maps a kernel as one block. Windows has only the older linker, which maps code and constants
# separately. They may land over 2 GB apart, so there a kernel must use whole 64-bit addresses.
_JIT_LINK = sys.platform != "win32"
_CODE_MODEL = "small" if _JIT_LINK else "large"
# A linker takes 150 kB, and keeps 8 kB of every kernel that it has loaded. So new ones take over.
_LOADS_PER_LINKER = 32

_loads = itertools.count()
_contexts: list[Any] = []
_unused: list[Any] = []


class Function:
    """Loaded machine code, unloaded with this object. ``call`` takes 64-bit ints and releases the GIL."""

    def __init__(self, source: str, target: Target, parameters: int) -> None:
        settings = repr((target, _TUNING, _SPEED_LEVEL, _CODE_MODEL))
        key = "llvm", str(llvm.llvm_version_info), settings, source
        binary = disk_cache.compiled(key, lambda: compile_object(source, target))
        library = llvm.JITLibraryBuilder().add_object_img(binary).export_symbol(ENTRY)
        with forking.LOCK:
            generation, number = divmod(next(_loads), _LOADS_PER_LINKER)
            loaded = library.link(_linker(generation), f"kernel{number}")
        weakref.finalize(self, _unload, loaded).atexit = False
        self.source, self.address = source, loaded[ENTRY]
        self.call = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * parameters)(self.address)


def _unload(loaded: Any) -> None:
    """A finaliser can run under any other lock, so it never waits. The next one does what it leaves."""
    _unused.append(loaded)
    if forking.LOCK.acquire(blocking=False):
        try:
            while _unused:
                _unused.pop().close()
        finally:
            forking.LOCK.release()


def compile_object(source: str, target: Target) -> bytes:
    with forking.LOCK, _optimised(source, target) as module:
        binary: bytes = _machine(target).emit_object(module)
        return binary


def assembly(source: str, target: Target) -> str:
    with forking.LOCK, _optimised(source, target) as module:
        return str(_machine(target).emit_assembly(module))


@contextlib.contextmanager
def _optimised(source: str, target: Target) -> Iterator[Any]:
    """A context frees its modules, so it must not go first.

    After an exception a traceback may hold the module, for the garbage collector to free at any time. The
    context is then kept for good.
    """
    context = llvm.create_context()
    _contexts.append(context)
    module = llvm.parse_assembly(source, context)
    _optimise(module, _machine(target), target.quick)
    yield module
    module.close()
    _contexts.remove(context)


def _optimise(module: Any, machine: Any, quick: bool) -> None:
    module.data_layout = str(machine.target_data)
    tuning = llvm.create_pipeline_tuning_options(speed_level=_SPEED_LEVEL)
    for name, value in _TUNING.items():
        setattr(tuning, name, value)
    passes = llvm.create_pass_builder(machine, tuning)
    manager = llvm.create_new_module_pass_manager() if quick else passes.getModulePassManager()
    if quick:  # Generated code needs little more than its variables kept in registers.
        manager.add_sroa_pass()
        manager.add_simplify_cfg_pass()
    manager.run(module, passes)
    _free(manager)


def _free(manager: Any) -> None:
    """Its `close` finds an empty `_dispose` in its first base class, and leaks the pipeline's 200 kB."""
    dispose = getattr(type(manager).__bases__[-1], "_dispose", None)
    if dispose is not None and dispose is not type(manager)._dispose:
        dispose(manager)
        manager.detach()


@functools.cache
def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=_SPEED_LEVEL, reloc="pic", codemodel=_CODE_MODEL
    )


@functools.lru_cache(1)
def _linker(_generation: int) -> Any:
    """LLVM frees an earlier one when the last of its kernels is unloaded."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=_JIT_LINK)

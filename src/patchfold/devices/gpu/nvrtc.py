"""Compiling CUDA source. It needs no driver and no GPU."""

import functools
from typing import Any

from patchfold.core import cuda_extras
from patchfold.core.errors import BackendError
from patchfold.devices import disk_cache

# A weight is multiplied and then added, as on every other backend.
_FLAGS = ("--fmad=false",)
_OLDEST_IN_CUDA_12 = 50


@functools.cache
def _api() -> tuple[Any, tuple[int, int]]:
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except Exception as error:  # Each version of the bindings has its own class for a missing library.
        raise BackendError(f"NVRTC cannot be loaded; {cuda_extras.advice()}") from error
    return nvrtc, (major, minor)


def version() -> str:
    return "{}.{}".format(*_api()[1])


def obstacle(architecture: int, driver: tuple[int, int]) -> str | None:
    """Why a GPU cannot run this compiler's code under a driver for that version of CUDA."""
    api, own = _api()
    known = api.nvrtcGetSupportedArchs()[1]
    if architecture < min(known):
        if architecture < _OLDEST_IN_CUDA_12:
            return f"neither CUDA 12 nor 13 compiles for sm_{architecture}; use backend='opencl'"
        return f"NVRTC {version()} no longer compiles for sm_{architecture}; {cuda_extras.install('cuda12')}"
    # Machine code loads on any driver of its major version. PTX needs one that is as new as the compiler.
    if driver >= ((own[0], 0) if architecture in known else own):
        return None
    other = f"{cuda_extras.install('cuda12')}, or " if driver[0] == 12 < own[0] else ""
    return (
        f"the driver is for CUDA {driver[0]}.{driver[1]} and cannot load code from NVRTC {version()}; "
        f"{other}update the driver"
    )


def binary(source: str, architecture: int) -> bytes:
    return disk_cache.compiled(
        ("nvrtc", version(), *_FLAGS, str(architecture), source), lambda: build(source, architecture)[0]
    )


def build(source: str, architecture: int, *flags: str) -> tuple[bytes, str]:
    """Machine code, or PTX for a GPU that is newer than the compiler; and the compiler's log."""
    api, own = _api()
    known = [each for each in api.nvrtcGetSupportedArchs()[1] if each <= architecture]
    form = "CUBIN" if architecture in known else "PTX"
    target = f"--gpu-architecture={'sm' if form == 'CUBIN' else 'compute'}_{max(known)}"
    # From 12.4 on, it can skip declarations that no kernel uses: a tenth of a small compile.
    lean = ("--minimal",) if own >= (12, 4) else ()
    options = [flag.encode() for flag in (target, *_FLAGS, *lean, *flags)]
    _, program = api.nvrtcCreateProgram(source.encode(), b"patchfold.cu", 0, [], [])

    def output(part: str) -> bytes:
        content = bytes(getattr(api, f"nvrtcGet{part}Size")(program)[1])
        getattr(api, f"nvrtcGet{part}")(program, content)
        return content

    try:
        (status,) = api.nvrtcCompileProgram(program, len(options), options)
        log = output("ProgramLog").decode().rstrip("\0")
        if status:
            raise BackendError(f"NVRTC failed with {status.name}:\n{log}")
        return output(form), log
    finally:
        api.nvrtcDestroyProgram(program)

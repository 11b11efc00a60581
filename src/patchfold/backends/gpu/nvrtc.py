"""Compiling CUDA source. It needs no driver and no GPU."""

import functools
from typing import Any

from patchfold.core import cache
from patchfold.core.cuda import INSTALL
from patchfold.core.errors import BackendError

# A weight is multiplied and then added, as on every other backend.
_FLAGS = ("--fmad=false",)


@functools.cache
def _api() -> tuple[Any, str]:
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except Exception as error:  # Each version of the bindings has its own class for a missing library.
        raise BackendError(f"NVRTC cannot be loaded; {INSTALL}") from error
    return nvrtc, f"{major}.{minor}"


def version() -> str:
    return _api()[1]


def binary(source: str, architecture: int) -> bytes:
    return cache.compiled(
        ("nvrtc", version(), *_FLAGS, str(architecture), source), lambda: build(source, architecture)[0]
    )


def build(source: str, architecture: int, *flags: str) -> tuple[bytes, str]:
    """Machine code, or PTX for a GPU that is newer than the compiler; and the compiler's log."""
    api, _ = _api()
    known = [each for each in api.nvrtcGetSupportedArchs()[1] if each <= architecture]
    if not known:
        raise BackendError(
            f"NVRTC {version()} no longer compiles for sm_{architecture}; "
            "install CUDA 12's cuda-bindings and NVRTC"
        )
    form = "CUBIN" if architecture in known else "PTX"
    target = f"--gpu-architecture={'sm' if form == 'CUBIN' else 'compute'}_{max(known)}"
    # From 12.4 on, it can skip declarations that no kernel uses: a tenth of a small compile.
    lean = ("--minimal",) if tuple(api.nvrtcVersion()[1:]) >= (12, 4) else ()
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

"""Which extra to advise: ``[cuda]`` brings CUDA 13, and ``[cuda12]`` serves what CUDA 13 cannot."""

import contextlib
import ctypes
import functools
import sys

# CUDA 13 dropped the GPUs before Turing, such as the V100.
_OLDEST_IN_CUDA_13 = 75
_BUILT_FOR_CUDA_12 = ("cupy-cuda12x", "jax-cuda12-plugin")


def install(extra: str) -> str:
    return f"install patchfold with its [{extra}] extra"


def advice() -> str:
    """It starts no driver, and imports no framework."""
    return install("cuda12" if _packages_need_12() or _machine_needs_12() else "cuda")


def _packages_need_12() -> bool:
    """PyTorch decides if it has CUDA, because it pins the same packages as the extras."""
    if torch := _cuda_of_torch():
        return torch.startswith("12")
    return _version("cuda-bindings").startswith("12.") or any(map(_version, _BUILT_FOR_CUDA_12))


def _cuda_of_torch() -> str | None:
    from importlib import metadata

    if torch := sys.modules.get("torch"):
        return torch.version.cuda and str(torch.version.cuda)
    if not _version("torch"):
        return None
    # PyTorch's own index marks the version, as in 2.6.0+cu126. PyPI's builds only require such packages.
    marks = " ".join([_version("torch"), *(metadata.requires("torch") or ())])
    return next((major for major in ("12", "13") if f"cu{major}" in marks), None)


def _version(package: str) -> str:
    from importlib import metadata  # It takes 20 ms to import.

    with contextlib.suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return ""


@functools.cache
def _machine_needs_12() -> bool:
    """NVML comes with the driver. Unlike CUDA, it needs no bindings and leaves `fork` safe."""
    try:
        nvml = ctypes.CDLL("nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1")
    except OSError:
        return False
    if nvml.nvmlInit_v2():
        return False
    try:
        version = ctypes.c_int()
        nvml.nvmlSystemGetCudaDriverVersion(ctypes.pointer(version))
        return 0 < version.value < 13000 or any(each < _OLDEST_IN_CUDA_13 for each in _architectures(nvml))
    finally:
        nvml.nvmlShutdown()


def _architectures(nvml: ctypes.CDLL) -> list[int]:
    count, major, minor, handle, found = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), ctypes.c_void_p(), []
    nvml.nvmlDeviceGetCount_v2(ctypes.pointer(count))
    for index in range(count.value):
        if not (
            nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.pointer(handle))
            or nvml.nvmlDeviceGetCudaComputeCapability(handle, ctypes.pointer(major), ctypes.pointer(minor))
        ):
            found.append(10 * major.value + minor.value)
    return found

"""Which extra to advise: ``[cuda]`` brings CUDA 13, and ``[cuda12]`` goes with packages built for CUDA 12."""

import contextlib
import runpy

_BUILT_FOR_CUDA_12 = ("cupy-cuda12x", "jax-cuda12-plugin")


def install(extra: str) -> str:
    return f"install patchfold with its [{extra}] extra"


def advice() -> str:
    """It starts no driver, and imports no framework."""
    return install("cuda12" if _packages_need_12() else "cuda")


def _packages_need_12() -> bool:
    """PyTorch decides if it has CUDA, because it pins the same packages as the extras."""
    from importlib import metadata  # It takes 20 ms to import.

    with contextlib.suppress(metadata.PackageNotFoundError, OSError):
        build = runpy.run_path(str(metadata.distribution("torch").locate_file("torch/version.py")))
        if build.get("cuda"):
            return int(build["cuda"].partition(".")[0]) < 13
    if any(each.version.startswith("12.") for each in metadata.distributions(name="cuda-bindings")):
        return True
    return any(list(metadata.distributions(name=name)) for name in _BUILT_FOR_CUDA_12)

"""The table of backends, each imported when first used. They compile and launch, and know no operator."""

import functools
import sys
from typing import Any, NamedTuple

from patchfold.core import forking
from patchfold.core.errors import BackendError, one_of
from patchfold.core.protocols import Status
from patchfold.core.view import Device


class Entry(NamedTuple):
    module: str
    home: str  # the kind of device whose arrays it works on in place; all accept host arrays


# The first entry for a kind of device is its default.
BACKENDS = {
    "cpu": Entry("cpu.launch", "host"),
    "reference": Entry("reference", "host"),
    "cuda": Entry("gpu.cuda", "cuda"),
    "opencl": Entry("gpu.opencl", "opencl"),
    "gles": Entry("gpu.gles", "gles"),
}
# Bounded, because each OpenCL context is a device.
_DEVICES_KEPT = 64


def load(name: str) -> Any:
    """A module with ``status()``. A GPU's also has ``runtime_for(device)``."""
    return forking.load(f"{__name__}.{BACKENDS[name].module}")


def parse(name: Any) -> str | None:
    if name is not None and (not isinstance(name, str) or name not in BACKENDS):
        raise BackendError(f"backend={name!r} is not known; use {one_of(BACKENDS)}")
    return name


def choose(given: Any, device: Device) -> str:
    """The backend that runs a call on ``device``; a named one is never replaced."""
    default = next(known for known, entry in BACKENDS.items() if entry.home == device.kind)
    name = parse(given) or default
    if device.kind not in ("host", BACKENDS[name].home):
        raise BackendError(
            f"backend={name!r} cannot reach an array on {device}; copy it to the host first, "
            f"or use backend={default!r}"
        )
    status = load(name).status()
    if not status.available:
        raise BackendError(f"backend={name!r} is unavailable: {status.detail}")
    return name


@functools.lru_cache(_DEVICES_KEPT)
def reaches(device: Device) -> bool:
    """Whether the default backend can run on arrays that live on ``device``. A no is remembered too."""
    if device.kind == "cuda":
        return bool(forking.load(f"{__name__}.gpu.cuda").reaches(device))
    # Arrays on the host or in an OpenCL context show that their backend has what it needs.
    return any(entry.home == device.kind for entry in BACKENDS.values())


def backend_status() -> dict[str, Status]:
    """For each backend, whether it is ``available`` here and, as ``detail``, its devices or what it lacks."""
    # A GPU backend that is not loaded has not started its driver, and asking must not start it.
    on_gpus = {name: entry.module for name, entry in BACKENDS.items() if entry.home != "host"}
    unused = [name for name, module in on_gpus.items() if f"{__name__}.{module}" not in sys.modules]
    answers = forking.load(f"{__name__}.probe").statuses(unused)
    return {name: answers.get(name) or load(name).status() for name in BACKENDS}

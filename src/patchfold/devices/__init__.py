"""The table of backends. Each is imported when first used."""

import functools
import sys
from typing import Any, NamedTuple, cast

from patchfold.core import forking
from patchfold.core.errors import BackendError, one_of
from patchfold.core.protocols import Backend, Status
from patchfold.core.view import Device


class Entry(NamedTuple):
    module: str
    home: str  # the kind of device whose arrays it works on in place; all accept host arrays


# The first entry for a kind of device is its default.
BACKENDS = {
    "cpu": Entry("devices.cpu.backend", "host"),
    "reference": Entry("operators.columns.reference", "host"),
    "cuda": Entry("devices.gpu.cuda", "cuda"),
    "opencl": Entry("devices.gpu.opencl", "opencl"),
    "gles": Entry("devices.gpu.gles", "gles"),
}
# Bounded, because each OpenCL context is a device.
_DEVICES_KEPT = 64


def load(name: str) -> Backend:
    return cast("Backend", forking.load(f"patchfold.{BACKENDS[name].module}"))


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
    unused = [
        name
        for name, entry in BACKENDS.items()
        if entry.home != "host" and f"patchfold.{entry.module}" not in sys.modules
    ]
    answers = forking.load(f"{__name__}.probe").statuses(unused)
    return {name: answers.get(name) or load(name).status() for name in BACKENDS}

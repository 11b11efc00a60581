"""What a tensor's device can do."""

import functools
from typing import Any

import torch

from patchfold import devices
from patchfold.core.view import Device


def is_out_of_reach(tensor: Any) -> bool:
    """Whether no backend runs on its device. A meta tensor has nothing to run on, and needs none."""
    return not has_backend(tensor.device)


@functools.cache
def has_backend(device: Any) -> bool:
    if device.type == "cuda":  # A ROCm build calls its devices that too.
        return torch.version.hip is None and devices.reaches(Device("cuda", device.index))
    return device.type in ("cpu", "meta")


def has_doubles(device: Any) -> bool:
    if device.type == "xpu":
        return bool(torch.xpu.get_device_properties(device).has_fp64)
    return bool(device.type != "mps")

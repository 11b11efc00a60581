"""CLBlast's im2col and col2im, through its C interface: the peer of the OpenCL backend."""

import ctypes
import ctypes.util
import functools
import math
from typing import Any

import numpy as np
import pyopencl
import pyopencl.array

from patchfold.cli.bench.rig import Unsuited
from patchfold.cli.bench.workloads import Workload
from patchfold.core.dtypes import Array
from patchfold.devices.gpu import opencl

_CROSS_CORRELATION = 151
_PRECISIONS = {"float32": "S", "float64": "D", "float16": "H"}


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(ctypes.util.find_library("clblast") or "libclblast.so.1")
    except OSError as error:
        raise Unsuited("CLBlast is not installed (on Debian: libclblast1)") from error


class Call:
    """One direction of a workload, with its arrays on the device. The batch passes as more channels."""

    def __init__(self, workload: Workload, direction: str, data: Array) -> None:
        w, extra = workload, 2 - len(workload.kernel)
        if w.layout != "columns" or w.channels_last or extra < 0 or w.dtype not in _PRECISIONS:
            raise Unsuited("it has only channels-first columns of one or two axes, in IEEE floats")
        if direction == "col2im" and any(
            math.gcd(*steps) > 1 for steps in zip(w.stride, w.dilation, strict=True)
        ):
            raise Unsuited("its col2im is wrong where stride and dilation have a common factor")
        self.function = getattr(_library(), f"CLBlast{_PRECISIONS[w.dtype]}{direction}")
        self.queue = opencl.host_queue()
        self.source = pyopencl.array.to_device(self.queue, data)
        self.result = pyopencl.array.to_device(self.queue, np.zeros(w.shapes(direction)[1], w.dtype))
        pairs = (w.spatial, 1), (w.kernel, 1), (w.padding, 0), (w.stride, 1), (w.dilation, 1)
        self.sizes = [
            w.shape[0] * w.channels,
            *(number for pair, unit in pairs for number in (unit,) * extra + pair),
        ]

    def __call__(self) -> Any:
        """Its col2im adds onto the result, so only the first call gives the image."""
        queue, event = ctypes.c_void_p(self.queue.int_ptr), ctypes.c_void_p()
        buffers = [
            part
            for array in (self.source, self.result)
            for part in (ctypes.c_void_p(array.data.int_ptr), ctypes.c_size_t(0))
        ]
        sizes = map(ctypes.c_size_t, self.sizes)
        status = self.function(_CROSS_CORRELATION, *sizes, *buffers, ctypes.byref(queue), ctypes.byref(event))
        if status:
            raise Unsuited(f"it returned status {status}")
        self.event = pyopencl.Event.from_int_ptr(event.value, retain=False)
        self.event.wait()
        return self.result

    def seconds(self, _: object) -> float:
        """The kernel's own time: the least of a few runs, because all of a staged run's rounds are one."""
        timings = []
        for _ in range(3):
            self()
            timings.append((self.event.profile.end - self.event.profile.start) / 1e9)
        return float(min(timings))

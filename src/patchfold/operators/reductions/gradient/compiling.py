"""From a checked call to its launch."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from patchfold import devices
from patchfold.core import forking
from patchfold.core.protocols import Arguments, InOrder, Launch
from patchfold.core.view import ArraySignature, array_at
from patchfold.devices import float_mode
from patchfold.devices.gpu.launch import bind
from patchfold.operators.reductions.compiling import check_backend
from patchfold.operators.reductions.gradient import gpu
from patchfold.operators.reductions.gradient.problem import lower
from patchfold.operators.reductions.options import ReduceOptions

# By position: the windows' gradients, their sources and the result. Of x, which is left out, only the shape
# counts.
_ACCESSES = {0: "read", 1: "read", 3: "write"}


def prepare(options: ReduceOptions, backend: str, signatures: Sequence[ArraySignature]) -> Any:
    check_backend(backend)
    arrays = [signatures[position] for position in _ACCESSES]
    if 0 in arrays[-1].shape:
        return InOrder([])
    if backend == "reference":
        return _Reference(options, arrays)
    if backend == "cpu":
        cpu = forking.load("patchfold.operators.reductions.gradient.cpu")
        return cpu.launch(lower(options, arrays, False), [(position, 0) for position in _ACCESSES])
    bound = [bind(position, signatures[position], access) for position, access in _ACCESSES.items()]
    job = gpu.job(lower(options, [each for each, _ in bound], True))
    return devices.load(backend).runtime_for(arrays[0].device).launch(job, [each for _, each in bound])


class _Reference(Launch):
    def __init__(self, options: ReduceOptions, arrays: Sequence[ArraySignature]) -> None:
        self.window, self.arrays = options.window, arrays

    @float_mode.standard
    def __call__(self, addresses: list[int], stream: Any, arguments: Arguments = ()) -> None:
        pairs = zip(_ACCESSES, self.arrays, strict=True)
        arrays = (array_at(addresses[position], *each[:3], None) for position, each in pairs)
        y, sources, out = (np.moveaxis(each, -1, 0) if self.window.channels_last else each for each in arrays)
        rank, found = self.window.rank, (sources >= 0).nonzero()
        out[...] = 0
        with np.errstate(all="ignore"):
            np.add.at(out, (*found[:-rank], *np.unravel_index(sources[found], out.shape[-rank:])), y[found])

    def explain(self) -> str:
        return "schedule: NumPy adds each window's gradient in order; nothing is generated"

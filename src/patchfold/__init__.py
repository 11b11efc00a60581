"""im2col and col2im at the speed of memory, in any rank, layout and type."""

from patchfold.api.columns import col2im, im2col
from patchfold.api.convolution import conv, conv_transpose, pack_weights
from patchfold.api.plans import Plan, plan
from patchfold.api.reductions import reduce_windows
from patchfold.api.tiles import map_patches
from patchfold.api.weighted import adaptive_conv, adaptive_conv_transpose, local_attention, local_correlation
from patchfold.core.errors import BackendError, DTypeError, GeometryError, PatchfoldError
from patchfold.devices import backend_status
from patchfold.devices.cpu.threads import get_num_threads, set_num_threads

__version__ = "0.2.0"

__all__ = [
    "BackendError",
    "DTypeError",
    "GeometryError",
    "PatchfoldError",
    "Plan",
    "adaptive_conv",
    "adaptive_conv_transpose",
    "backend_status",
    "col2im",
    "conv",
    "conv_transpose",
    "get_num_threads",
    "im2col",
    "local_attention",
    "local_correlation",
    "map_patches",
    "pack_weights",
    "plan",
    "reduce_windows",
    "set_num_threads",
]

# Pickles name these by module; the public name stays put when files move.
for _public in (BackendError, DTypeError, GeometryError, PatchfoldError, Plan, plan):
    _public.__module__ = __name__

"""From a checked call to its launch: one kernel, or several with a workspace between them."""

from patchfold.core import dtypes
from patchfold.core.errors import BackendError, GeometryError
from patchfold.core.protocols import InOrder, Launch
from patchfold.core.view import ArrayType
from patchfold.operators.weighted.lowering import Call
from patchfold.operators.weighted.options import WeightAxes, WeightedOptions
from patchfold.operators.weighted.problem import RESULTS, Kind, Signatures, Span
from patchfold.operators.weighted.summing import summed_correlation

# A transpose visits each padded cell that repeats an element. So many take well under a millisecond.
_FREE_PADDING = 2**16


def prepare(kind: Kind, options: WeightedOptions, backend: str, signatures: Signatures) -> Launch:
    if backend == "gles":
        raise BackendError("backend='gles' has no kernels for weighted windows; use 'opencl' or 'cpu'")
    if 0 in signatures[RESULTS[kind][0]].shape:
        return InOrder([])
    call = Call(options, backend, signatures)
    if kind == "transpose":
        _check_padding(call)
    if kind == "transpose" and options.softmax:
        return _softmax_then_transpose(call)
    if kind == "correlation" and call.sizes.broadcasts(signatures["weights"].shape):
        return summed_correlation(call)
    return call.stage(kind, call.arguments)


def _softmax_then_transpose(call: Call) -> Launch:
    """An element gathers from many windows, and would otherwise work out all their softmaxes by itself."""
    logits, own = call.arguments["weights"], call.weights
    if call.options.ignores:  # The mask differs between windows, even if the logits do not.
        own = call.sizes.whole(own.groups, bool(own.phases))._replace(batch=own.batch)
    spans = tuple(_as_in(own, dim, span) for dim, span in enumerate(call.spans))
    workspace = ArrayType(own.joined(call.options.window), dtypes.native(logits.signature.dtype))
    softmax = call.in_workspace(*workspace)
    normalise = call.stage(
        "correlation",
        {"logits": logits, "probabilities": softmax},
        channels=0,
        spans=spans,
        batch=own.batch,
        batch_periods=own.batch,
        periods=tuple(span.windows for span in spans),
    )
    return InOrder([normalise, call.stage("transpose", call.arguments | {"weights": softmax})], workspace)


def _as_in(weights: WeightAxes, dim: int, span: Span) -> Span:
    """With only the windows and phases that weights have, which may broadcast."""
    if weights.phases:
        return span._replace(upsample=weights.phases[dim], windows=weights.outputs[dim])
    return span if weights.outputs[dim] > 1 else span._replace(upsample=1, windows=1)


def _check_padding(call: Call) -> None:
    mode = call.options.plain_window.pad_mode
    for index, axis in enumerate(call.axes if mode != "constant" else ()):
        padding = axis.before + max(axis.overhang, 0)
        if padding > (most := max(_FREE_PADDING, axis.size + axis.kernel * axis.windows)):
            raise GeometryError(
                f"spatial axis {index} has {padding} elements of padding, and a transpose under pad_mode="
                f"{mode!r} takes at most {most} there; use a smaller dilation, or pad_mode='constant'"
            )

"""One call for each feature of the weighted windows' kernels. As a program, it takes a backend and names."""

import sys

from patchfold import devices
from support import caching, weighted_families
from support.weighted import Case

_SQUARE, _LAST = (3, 3), {"channels_last": True}
CALLS = {
    "conv-vectors": ("conv", Case((6, 20), (3, 5), groups=2, channels=9)),
    "conv-odd-halves": ("conv", Case((7, 19), (2, 5), dtype="float16", softmax=True, pad_mode="ignore")),
    "conv-upsampled": ("conv", Case((5, 18), _SQUARE, upsample=(3, 2), softmax=True, phased=True)),
    "conv-last-clamped": (
        "conv",
        Case(
            (9, 21),
            _SQUARE,
            groups=2,
            channels=8,
            dtype="bfloat16",
            softmax=True,
            padding="clamp",
            dilation=(2, 1),
            **_LAST,
        ),
    ),
    "conv-strided-volume": ("conv", Case((4, 5, 37), (2, 3, 3), stride=(1, 2, 2), pad_mode="reflect")),
    "conv-long-signal": ("conv", Case((70,), (25,), channels=2, dtype="float64", broadcast=(0, 3))),
    "conv-complex": ("conv", Case((3, 2, 3, 4), (2, 1, 2, 2), dtype="complex64", pad_mode="wrap")),
    "conv-clamped-volume": ("conv", Case((7, 5, 6), (2, 2, 2), padding="clamp", dilation=(3, 2, 1))),
    "transpose-vectors": ("transpose", Case((6, 20), (3, 5), channels=5)),
    "transpose-upsampled": ("transpose", Case((4, 18), _SQUARE, upsample=2, softmax=True, pad_mode="ignore")),
    "transpose-dilated": ("transpose", Case((11, 19), (4, 2), dilation=2, dtype="bfloat16")),
    "transpose-last-clamped": ("transpose", Case((10, 37), (3, 4), channels=4, padding="clamp", **_LAST)),
    "transpose-strided": ("transpose", Case((7, 39), (3, 5), stride=(2, 3), dilation=(1, 2))),
    "transpose-repeats": (
        "transpose",
        Case((6, 35), _SQUARE, stride=(1, 2), padding=((7, 1), (2, 3)), pad_mode="symmetric"),
    ),
    "transpose-complex": ("transpose", Case((9,), (3,), dtype="complex128", pad_mode="edge", upsample=2)),
    "correlation-vectors": ("correlation", Case((6, 20), (3, 5), channels=13)),
    "correlation-dilated": ("correlation", Case((9, 17), (13, 2), dilation=2)),
    "correlation-last-clamped": (
        "correlation",
        Case((7, 19), _SQUARE, groups=2, channels=16, dtype="float16", padding="clamp", **_LAST),
    ),
    "correlation-summed": ("correlation", Case((5, 150), _SQUARE, batch=(3,), broadcast=(0, 3, 4))),
    "correlation-complex": ("correlation", Case((9,), (3,), dtype="complex64", stride=2, broadcast=(0,))),
    "logits-exchanged": ("logit_gradient", Case((6, 18), (3, 5), upsample=(1, 2), pad_mode="ignore")),
    "logits-last-clamped": (
        "logit_gradient",
        Case((7, 18), (3, 4), groups=2, channels=8, dtype="bfloat16", padding="clamp", **_LAST),
    ),
    "logits-alone": ("logit_gradient", Case((3, 4, 5), (2, 3, 2), dtype="float64")),
}


def check(name, backend, kind="numpy"):
    """With several tiles on each axis, and on a GPU with the tiles of a large problem."""
    operation, case = CALLS[name]
    with caching.uncached(), weighted_families.small_tiles(), weighted_families.large_tiles():
        case.check(operation, backend, kind)


if __name__ == "__main__":
    print(devices.load(sys.argv[1]).status().detail)
    for each in sys.argv[2:] or CALLS:
        check(each, sys.argv[1])
        print(each, "ok", flush=True)

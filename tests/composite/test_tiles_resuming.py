"""An interrupted `map_patches` keeps what is finished, and its note says how to get the rest."""

import itertools
import sys

import numpy as np
import pytest
from support.cases import random_values
from support.effort import scaled
from support.memory import assert_same_bits
from support.tiles import Chunked, Failing

import patchfold as pf

IMAGE = random_values((2, 50, 70), "float32")
TILE = (16, 16)
pytestmark = pytest.mark.usefixtures("short_bands")


def uneven(stack):
    return stack + stack[(slice(None), *[slice(1)] * (stack.ndim - 1))]


def noted(error):
    region = eval(error.__notes__[-1].partition("region=")[2])
    assert region == error.remaining_region
    return region


def resumed(fn, x, kernel, out, calls, **options):
    """Interrupts a job after so many calls, again and again. Returns the regions that remained."""
    regions = [options.pop("region", None)]
    for _ in range(40):
        try:
            pf.map_patches(Failing(fn, calls), x, kernel, out=out, region=regions[-1], **options)
        except KeyboardInterrupt as error:
            regions.append(noted(error))
        else:
            return regions[1:]
    return pytest.fail(f"the job makes no progress past {regions[-1]}")


@pytest.mark.parametrize("call", [0, 5, 6, 13, 23])
def test_all_before_the_noted_region_is_in_out(call, device):
    pytest.importorskip("torch")
    whole = pf.map_patches(uneven, IMAGE, TILE)
    for options in ({}, {"device": device}):
        out = Chunked(np.zeros_like(whole), (2, 20, 20))
        with pytest.raises(KeyError) as caught:
            pf.map_patches(Failing(uneven, call, KeyError), IMAGE, TILE, batch_size=1, out=out, **options)
        region, row = noted(caught.value), [0, 12, 24, 34][call // 6]
        assert region == np.s_[row:50, 0:70]
        assert_same_bits(out.values[:, :row], whole[:, :row])
        assert not out.values[:, row:].any()
        assert_same_bits(pf.map_patches(uneven, IMAGE, TILE, out=out, region=region, **options).values, whole)


def test_several_results_of_other_sizes_with_a_mask_and_finish():
    def fn(stack):
        return uneven(stack), uneven(stack)[..., ::2, ::2], stack[:, :, 0, 0]

    options = {
        "scale": (1, 0.5, None),
        "reduce": ("mean", "mean", "grid"),
        "finish": (lambda piece: piece.argmax(0), None, None),
        "where": IMAGE[0] > np.quantile(IMAGE[0], 0.99),
        "fill": 0,
        "batch_size": 2,
    }
    whole = pf.map_patches(fn, IMAGE, TILE, **options)
    out = tuple(Chunked(np.full_like(each, 7), [3] * each.ndim) for each in whole)
    assert len(resumed(fn, IMAGE, TILE, out, 7, **options)) > 1
    for result, expected in zip(out, whole, strict=True):
        assert_same_bits(result.values, expected)


@pytest.mark.parametrize(
    ("shape", "chunks", "calls", "first"),
    [
        ((3, 50, 70), (1, 20, 20), 30, np.s_[1:3, 0:50, 0:70]),
        ((3, 50, 70), (3, 20, 20), 40, np.s_[24:50, 0:70]),
        ((2, 3, 20, 16), (1, 2, 20, 20), 7, np.s_[1:2, 0:3, 0:20, 0:16]),
        ((200,), (30,), 5, np.s_[60:200,]),
        ((3, 200), (3, 30), 10, np.s_[36:200,]),
    ],
)
def test_batches_and_signals(shape, chunks, calls, first):
    x, kernel = random_values(shape, "float32"), TILE[: 1 + (len(shape) > 2)]
    out = Chunked(np.zeros_like(x), chunks)
    assert resumed(uneven, x, kernel, out, calls, channels=False, batch_size=1)[0] == first
    assert_same_bits(out.values, pf.map_patches(uneven, x, kernel, channels=False))


@pytest.mark.parametrize("part", ["__getitem__", "__setitem__", "finish", "where"])
@pytest.mark.parametrize("helped", [False, True])
def test_any_part_may_fail(part, helped, monkeypatch):
    options = {"finish": np.negative, "where": lambda t: t[:, 0, 0, 0] > 0, "fill": 0, "batch_size": 2}
    options |= {"device": pytest.importorskip("torch").device("cpu")} if helped else {}
    whole, out = pf.map_patches(uneven, IMAGE, TILE, **options), Chunked(np.ones_like(IMAGE), (2, 10, 70))
    failing = Failing(
        options.get(part) or getattr(Chunked, part), {"where": 7, "finish": 20}.get(part, 3), OSError
    )
    if part in options:
        options[part] = failing
    else:
        monkeypatch.setattr(Chunked, part, lambda *arguments: failing(*arguments))
    with pytest.raises(OSError) as caught:  # noqa: PT011
        pf.map_patches(uneven, Chunked(IMAGE, out.chunks), TILE, out=out, **options)
    assert noted(caught.value)[0].start > 0
    assert_same_bits(
        pf.map_patches(uneven, IMAGE, TILE, out=out, region=noted(caught.value), **options).values, whole
    )


@pytest.mark.parametrize("options", [{}, {"where": IMAGE[0, :, :28] > 0, "fill": 0}], ids=["plain", "masked"])
def test_an_interrupt_between_any_two_lines(options):
    x = np.stack([IMAGE, -IMAGE])[..., :28]
    whole = pf.map_patches(uneven, x, TILE, **options)

    def run(stop):
        lines, out = itertools.count(), Chunked(np.zeros_like(whole), (1, 2, 20, 28))

        def trace(frame, event, _):
            if event == "line" and next(lines) == stop:
                raise KeyboardInterrupt
            return (
                trace if frame.f_code.co_filename.endswith(("bands.py", "sinks.py", "blending.py")) else None
            )

        before, region = sys.gettrace(), np.s_[:0, :]
        sys.settrace(trace)
        try:
            pf.map_patches(uneven, x, TILE, out=out, batch_size=3, **options)
        except KeyboardInterrupt as error:
            region = noted(error)
        finally:
            sys.settrace(before)
        assert_same_bits(pf.map_patches(uneven, x, TILE, out=out, region=region, **options).values, whole)
        return next(lines)

    total = run(-1)
    for stop in range(0, total, max(1, total // scaled(60))):
        run(stop)


def test_without_out_there_is_nothing_to_resume():
    with pytest.raises(KeyError) as caught:
        pf.map_patches(Failing(uneven, 9, KeyError), IMAGE, TILE, batch_size=1)
    assert not hasattr(caught.value, "__notes__")


def test_a_region_needs_a_whole_sized_out():
    with pytest.raises(pf.GeometryError, match="region picks a part of out") as caught:
        pf.map_patches(uneven, IMAGE, TILE, region=np.s_[:9, :], out=IMAGE[:, :9].copy())
    assert not hasattr(caught.value, "remaining_region")


def pair(stack):
    return stack, stack


@pytest.mark.parametrize("wrap", [np.asarray, lambda array: Chunked(array, (1, 8, 8))])
@pytest.mark.parametrize("options", [{}, {"finish": np.negative}, {"reduce": "max", "finish": np.negative}])
def test_an_out_of_the_wrong_shape_is_nothing_to_resume(wrap, options):
    right, wrong = np.zeros_like(IMAGE), np.zeros_like(IMAGE[:, 1:])
    for fn, out in ((uneven, wrap(wrong)), (pair, (wrap(right), wrap(wrong)))):
        with pytest.raises(pf.GeometryError, match=r"has shape \(2, 49, 70\)") as caught:
            pf.map_patches(fn, IMAGE, TILE, out=out, **options)
        assert not hasattr(caught.value, "__notes__")
        assert not hasattr(caught.value, "remaining_region")
    assert not wrong.any()


@pytest.mark.parametrize("calls", [0, 20])
def test_an_error_of_the_library_says_how_to_resume_only_once_rows_are_finished(calls):
    out, fn = np.zeros_like(IMAGE), Failing(uneven, calls, pf.BackendError)
    with pytest.raises(pf.BackendError) as caught:
        pf.map_patches(fn, IMAGE, TILE, out=out, batch_size=1, meta=np.empty((0, 2, *TILE), "f4"))
    assert hasattr(caught.value, "__notes__") == out.any() == bool(calls)
    if calls:
        pf.map_patches(uneven, IMAGE, TILE, out=out, region=noted(caught.value))
        assert_same_bits(out, pf.map_patches(uneven, IMAGE, TILE))

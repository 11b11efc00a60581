"""A slice of the fuzzer, and faults that it must catch."""

import ctypes
import functools
import re

import fuzz
import numpy as np
import pytest
from support import differential, families, kinds

import patchfold as pf
from patchfold.core.view import byte_span


@pytest.mark.parametrize(("name", "cases"), [("cpu", 16), ("cuda", 36), ("opencl", 4), ("gles", 4)])
def test_a_slice(name, cases, capsys):
    flags = f"--backend {kinds.require(name)} --cases {cases} --members 2 --jobs 1"
    assert fuzz.main(flags.split()) == 0
    assert re.search(rf"ran {cases} of {cases} .* [1-9]\d* distinct kernels: [1-9]", capsys.readouterr().out)


def end_of(array):
    return array.ctypes.data + byte_span(array.shape, array.strides, array.itemsize)[1]


def flip_a_bit(address):
    ctypes.c_uint8.from_address(address).value ^= 1


def wrong_bit(call, source, out):
    flip_a_bit(call().ctypes.data)


def nothing_written(call, source, out):
    pass


def input_changed(call, source, out):
    call()
    flip_a_bit(source.ctypes.data)


def write_past_the_end(call, source, out):
    flip_a_bit(end_of(call()))


def read_past_the_end(call, source, out):
    call()
    ctypes.string_at(end_of(source), 1)


def plant(fault, replace=setattr):
    """Every backend becomes the reference with a fault, so nothing needs compiling."""

    def faulty(function, source, *arguments, backend, out, **options):
        call = functools.partial(function, source, *arguments, **options, out=out, backend="reference")
        if backend == "reference" or out is None:
            return call()
        fault(call, source, out)
        return out

    for name in ("im2col", "col2im"):
        replace(pf, name, functools.partial(faulty, getattr(pf, name)))


def first_family(function):
    drawn = (families.family(f"1.{number}", "cpu") for number in range(1000))
    return next(
        each for each in drawn if each.function == function and each.out and each.result_type == np.float32
    )


@pytest.mark.parametrize("function", ["im2col", "col2im"])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (wrong_bit, r"at \[\[0"),
        (nothing_written, r"at \[\[0"),
        (input_changed, "source was written to"),
        (write_past_the_end, "outside out"),
    ],
)
def test_a_planted_fault_is_caught(function, fault, message, monkeypatch):
    family = first_family(function)
    member = families.member(family, 0)
    member = member._replace(out=member.out._replace(at_end=True, slack=4))
    plant(fault, monkeypatch.setattr)
    with differential.conditions(family, "cpu"), pytest.raises(AssertionError, match=message):
        differential.check(family, member, "cpu")


@pytest.mark.parametrize(("fault", "verdict"), [(wrong_bit, "failed"), (read_past_the_end, "crashed")])
@pytest.mark.slow
def test_a_failure_is_named_and_its_name_reproduces_it(fault, verdict, capsys, monkeypatch):
    monkeypatch.setattr(fuzz, "_MOST_FAILURES", 1)
    prepare = functools.partial(plant, fault)
    assert fuzz.main(["--cases", "100", "--members", "5", "--jobs", "1"], prepare) == 1
    report = capsys.readouterr().out.rpartition("\ncpu ")[0]
    assert re.search(rf"case [\d.]+ {verdict}", report)
    assert fuzz.main(report.partition("python tests/fuzz.py")[2].split(), prepare) == 1
    assert capsys.readouterr().out.startswith(report)


def test_running_out_of_time_is_no_failure(capsys):
    assert fuzz.main(["--seconds", "0.01", "--jobs", "1"]) == 0
    assert "ran 0 of 10000 cases" in capsys.readouterr().out

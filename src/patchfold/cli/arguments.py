"""The command's flags."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import patchfold as pf
from patchfold.devices import BACKENDS

PEERS = ("eager", "tensor-unfold", "numpy", "compile", "jax", "clblast")
SUITES = ("standard", "awkward", "tuned", "unseen")


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="patchfold", description=pf.__doc__)
    top.add_argument("--version", action="version", version=f"patchfold {pf.__version__}")
    commands = top.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="list the backends, their devices, and why one is unavailable")
    _demo(commands.add_parser("demo", help="denoise a photograph with im2col, a DCT threshold and col2im"))
    _bench(
        commands.add_parser("bench", help="time both operations against the memory limit and other libraries")
    )
    return top


def _demo(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add(
        "image", nargs="?", type=Path, help="a PNG, JPEG or TIFF; by default a portrait that Matplotlib ships"
    )
    add(
        "-o", "--output", type=Path, default=Path("patchfold-demo.png"), help="the PNG to write (%(default)s)"
    )
    add(
        "--noise",
        type=_positive(float),
        default=25.0,
        help="the noise to add, in 255ths of full scale (%(default)s)",
    )
    add("--backend", choices=BACKENDS, default="cpu")


def _bench(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add(
        "--backend",
        choices=[name for name in BACKENDS if name != "reference"],
        help="(cpu; with --classic, all)",
    )
    add(
        "--classic",
        action="store_true",
        help="time each col2im algorithm on one shape, by default 512×512 with kernel 16 and padding 8",
    )
    add("--suite", choices=SUITES, help="the list of workloads to run (standard)")
    add("--only", type=_words, metavar="NAME,...", help="run these of the workloads")
    add("--sweep", type=int, metavar="SEED", help="run 100 large random problems instead, numbered from 0")
    add("--direction", choices=("im2col", "col2im"), help="run one direction only")
    add(
        "--peers",
        type=_peers,
        metavar="NAME,...",
        help=f"all, none, or any of {', '.join(PEERS)} (eager, or numpy)",
    )
    add("--threads", type=_positive(int), help="for patchfold and PyTorch alike (as in `patchfold info`)")
    add("--rounds", type=_positive(int), default=9, help="timings that each median is taken of (%(default)s)")
    add("--json", type=Path, metavar="FILE", help="write every figure here")
    add("--chart", type=Path, metavar="FILE", help="draw a chart here, as PNG, SVG or PDF")
    add = command.add_argument_group("a shape of your own; lists are like 3,3 or 3x3").add_argument
    add("--shape", type=_ints, help="N,C,*spatial, or N,*spatial,C with --channels-last")
    for name in ("kernel", "stride", "padding", "dilation"):
        add(f"--{name}", type=_ints)
    add("--layout", choices=("columns", "rows"))
    add("--channels-last", action="store_true")
    add("--dtype")


def _positive(kind: Callable[[str], Any]) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        value = kind(text)
        if not 0 < value < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not a positive number")
        return value

    return number


def _words(text: str) -> list[str]:
    return [word.strip() for word in text.split(",")]


def _ints(text: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, _words(text.strip("()[], ").replace("x", ","))))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of ints, such as 3,3") from None


def _peers(text: str) -> list[str]:
    if text in ("all", "none"):
        return ["all"] * (text == "all")
    names = _words(text)
    for name in names:
        if name not in PEERS:
            raise argparse.ArgumentTypeError(
                f"{name!r} is not a peer; use all, none, or any of {', '.join(PEERS)}"
            )
    return names

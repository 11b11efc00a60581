"""What ``patchfold bench`` runs, from its flags."""

import argparse
import dataclasses
import importlib
import importlib.util
import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

import patchfold as pf
from patchfold import devices
from patchfold.cli import files
from patchfold.cli.bench import classic, peers, report, sweep, workloads
from patchfold.cli.bench.host import HostRig
from patchfold.cli.bench.measure import measure
from patchfold.cli.bench.rig import Rig
from patchfold.cli.bench.staged import StagedRig
from patchfold.cli.bench.workloads import DIRECTIONS, Workload
from patchfold.core import dtypes
from patchfold.core.errors import one_of
from patchfold.core.parsing import per_axis
from patchfold.core.view import HOST

_SHAPE_FLAGS = ("kernel", "stride", "padding", "dilation", "layout", "channels_last", "dtype")
_CHART_SUFFIXES = (".png", ".svg", ".pdf")


def run(options: argparse.Namespace) -> None:
    _check_outputs(options)
    pf.set_num_threads(options.threads or pf.get_num_threads())
    (_run_classic if options.classic else _run_workloads)(options)


def _run_classic(options: argparse.Namespace) -> None:
    for flag in ("suite", "only", "sweep", "direction", "peers", "chart"):
        if getattr(options, flag) is not None:
            raise pf.PatchfoldError(f"--{flag} does not go with --classic")
    # The default padding belongs to the default kernel.
    defaults = {**classic.DEFAULTS, "padding": None} if options.kernel else classic.DEFAULTS
    vars(options).update({name: getattr(options, name) or value for name, value in defaults.items()})
    workload, statuses = _own_workload(options), pf.backend_status()
    names = (
        [devices.choose(options.backend, HOST)]
        if options.backend
        else [name for name, status in statuses.items() if status.available]
    )
    for name in [options.backend] if options.backend else statuses:
        print(f"{name}: {'' if name in names else 'unavailable: '}{statuses[name].detail}")
    rows = classic.measure(workload, {name: make_rig(name, options.rounds) for name in names}, _with_progress)
    if options.json:
        with files.replacing(options.json) as draft:
            draft.write_text(
                json.dumps(
                    {"workload": dataclasses.asdict(workload), "rows": [row._asdict() for row in rows]},
                    indent=1,
                )
                + "\n"
            )
    classic.print_table(rows)


def _run_workloads(options: argparse.Namespace) -> None:
    chosen = _workloads(options)
    options.backend = devices.choose(options.backend, HOST)
    peer_names = _peers(options)
    setup = _setup(options, peer_names)
    rig = make_rig(options.backend, options.rounds)
    print(f"patchfold {pf.__version__} on {options.backend}: {setup['device']}")
    cases = {f"{w.name} {d}": (w, d) for d in DIRECTIONS if options.direction in (None, d) for w in chosen}
    results = [measure(rig, *cases[label], peer_names) for label in _with_progress(list(cases))]
    report.print_table(results, described=options.sweep is not None)
    if options.json:
        with files.replacing(options.json) as draft:
            report.write_json(draft, setup, results)
    if options.chart:
        with files.replacing(options.chart) as draft:
            report.draw_chart(draft, f"patchfold on {setup['device']}", results)


def _check_outputs(options: argparse.Namespace) -> None:
    for path in filter(None, (options.json, options.chart)):
        files.check_writable(path)
    if options.chart:
        importlib.import_module("matplotlib")
        if options.chart.suffix.lower() not in _CHART_SUFFIXES:
            raise pf.PatchfoldError(f"--chart {options.chart} must end in {one_of(_CHART_SUFFIXES)}")


def _workloads(options: argparse.Namespace) -> list[Workload]:
    if options.suite and (options.shape or options.sweep is not None):
        other = "--shape" if options.shape else "--sweep"
        raise pf.PatchfoldError(f"--suite and {other} both choose the shapes; leave out one")
    if options.shape and options.sweep is not None:
        raise pf.PatchfoldError("--sweep draws its own shapes; leave out --shape")
    if options.shape:
        return [_own_workload(options)]
    for flag in _SHAPE_FLAGS:
        if getattr(options, flag):
            raise pf.PatchfoldError(
                f"--{flag.replace('_', '-')} describes a shape of your own; pass --shape too"
            )
    suite = options.suite or "standard"
    listed = workloads.suite(suite) if options.sweep is None else sweep.problems(options.sweep)
    known = {workload.name: workload for workload in listed}
    for name in options.only or ():
        if name not in known:
            raise pf.PatchfoldError(f"--only {name} is not a workload; use {one_of(known)}")
    return [known[name] for name in options.only or known]


def _own_workload(options: argparse.Namespace) -> Workload:
    rank = len(options.shape) - 2
    if rank < 1 or min(options.shape) < 1 or not options.kernel or options.only:
        raise pf.PatchfoldError(
            "--shape takes a batch, channels and spatial sizes, with --kernel and without --only, "
            "as in --shape 8,3,224,224 --kernel 3"
        )
    geometry: dict[str, Any] = {}
    for name, default in (("kernel", 1), ("stride", 1), ("padding", 0), ("dilation", 1)):
        given = getattr(options, name) or (default,)
        geometry[name] = given * rank if len(given) == 1 else given
    per_axis(geometry["kernel"], "kernel", rank)
    if len(geometry["padding"]) != rank:
        raise pf.PatchfoldError(
            f"--padding has {len(geometry['padding'])} entries; give one, or one for each of {rank} axes"
        )
    dtype = dtypes.parse_dtype(options.dtype or "float32")
    (dtypes.check_movable if options.direction == "im2col" else dtypes.check_arithmetic)(dtype, "--dtype")
    layout = options.layout or "columns"
    workload = Workload(
        "custom", "given by flags", options.shape, layout, options.channels_last, dtype.name, **geometry
    )
    print(workload.plan)
    return workload


def _peers(options: argparse.Namespace) -> list[str]:
    names: list[str] = options.peers
    if names is None:
        usual = ["eager" if importlib.util.find_spec("torch") else "numpy"]
        names = {"opencl": ["clblast"], "gles": []}.get(options.backend, usual)
    elif names == ["all"]:
        names = [name for name in peers.LIBRARIES if (name == "clblast") == (options.backend == "opencl")]
    for name in names:
        if not importlib.util.find_spec(peers.LIBRARIES[name]):
            raise pf.PatchfoldError(
                f"the peer {name} needs {peers.LIBRARIES[name]}; install it, or name others in --peers"
            )
    return names


def _setup(options: argparse.Namespace, peer_names: list[str]) -> dict[str, Any]:
    """Configure the peers, and describe the run."""
    if len(peer_names) > 1:  # Eager alone runs as users get it; the fastest peer gets every advantage.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    libraries = {
        name: importlib.import_module(name)
        for name in {"numpy", *map(peers.LIBRARIES.__getitem__, peer_names)}
    }
    if "torch" in libraries:
        libraries["torch"].set_num_threads(pf.get_num_threads())
    return {
        "backend": options.backend,
        "device": devices.load(options.backend).status().detail,
        "threads": pf.get_num_threads(),
        "rounds": options.rounds,
        "torch_huge_pages": os.environ.get("THP_MEM_ALLOC_ENABLE") == "1",
        "versions": {
            "patchfold": pf.__version__,
            **{name: module.__version__ for name, module in sorted(libraries.items())},
        },
    }


def make_rig(backend: str, rounds: int) -> Rig:
    if devices.BACKENDS[backend].home == "host":
        return HostRig(backend, rounds)
    if (
        backend == "cuda"
        and importlib.util.find_spec("torch")
        and importlib.import_module("torch").cuda.is_available()
    ):
        from patchfold.cli.bench.cuda import CudaRig

        return CudaRig(backend, rounds)
    return StagedRig(backend, rounds)


def _with_progress(labels: Sequence[str]) -> Iterator[str]:
    console = Console(stderr=True)
    # No refresh thread: it would compete with what is being timed.
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns, console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    ) as progress:
        task = progress.add_task("", total=len(labels))
        for done, label in enumerate(labels):
            progress.update(task, description=label, completed=done, refresh=True)
            if not console.is_terminal:
                console.print(f"{done + 1}/{len(labels)} {label}")
            yield label

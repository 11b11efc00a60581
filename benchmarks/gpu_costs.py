"""Refit the GPU planner's cost models, `_CYCLES` in `gpu/search.py` and in `gpu/tiles/choosing.py`.

    python benchmarks/gpu_costs.py measure [DATA] [--seconds 150]   needs PyTorch and a CUDA GPU
    python benchmarks/gpu_costs.py fit [DATA]                       needs SciPy

`measure` times candidate kernels of large random problems, and stores each time with the counts that the
model weighs. `fit` prints new weights, and compares them with the source's on problems that they were not
fitted to. Measure again after changing a kernel or a count. The stored times are from an H100 80GB HBM3,
with driver 580.178.04 and NVRTC 13.0.
"""

import argparse
import concurrent.futures
import contextlib
import functools
import itertools
import json
import lzma
import math
import multiprocessing
import os
import random
import statistics
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from patchfold.cli.bench import sweep
from patchfold.cli.bench.workloads import DIRECTIONS, Workload
from patchfold.codegen.gpu.job import GpuJob
from patchfold.operators.columns.gpu import jobs, large, search, traffic
from patchfold.operators.columns.gpu.tiles import banks, choosing, growing
from patchfold.runtime import cache

DATA = Path(__file__).with_name("gpu_costs_h100.jsonl.xz")
MODELS = {"direct": search._CYCLES, "tiled": choosing._CYCLES}
# The most direct kernels for a problem, and the random tiles tried beside the planner's own.
MAPPINGS, TILES = 12, 8
# A kernel that is predicted to take this many times as long as the best teaches little, and is slow to time.
HOPELESS = 4
FOLDS = 5  # of the cross-validation
MOST_FAILURES = 10


class Candidate(NamedTuple):
    model: str
    counts: dict[str, float]
    job: GpuJob


def direct_candidates(problem, dimensions, ruled, rng: random.Random) -> Iterator[Candidate]:
    """The rules' thread mapping, the search's, and the search's after one to four random changes."""
    finder = search.Search(problem, dimensions, exchanges=True)
    found = search.improved(problem, dimensions, ruled, exchanges=True)
    best = found.choices if found else ruled
    tried = [ruled, best]
    for _ in range(10 * MAPPINGS):
        choices = best
        for kind in rng.sample(finder.changes(), rng.randint(1, 4)):
            choices = choices._replace(**rng.choice(kind))
        choices = finder.completed(choices)
        if finder.cost(choices) < HOPELESS * finder.cycles(best):
            tried.append(choices)
    distinct = {jobs.fixed(large.direct(problem, choices)): choices for choices in tried}
    for job, choices in itertools.islice(distinct.items(), MAPPINGS):
        yield Candidate("direct", traffic.count(problem, finder.mapping(choices), choices), job)


def tiled_candidates(problem, shared_bytes: int, rng: random.Random) -> Iterator[Candidate]:
    """The planner's tile, and tiles grown with less shared memory and a noisy model."""
    if not choosing.suits(problem):
        return

    def noisy(tile) -> float:
        return choosing.rough_cycles(tile) * rng.lognormvariate(0, 0.1)

    tried = [choosing.best(problem, shared_bytes, math.inf)]
    for _ in range(TILES):
        tile = growing.cheapest(
            rng.choice(choosing.wholes(problem)), shared_bytes >> rng.randint(0, 2), noisy
        )
        if tile and tile.bytes <= shared_bytes:
            tried += [(tile, each) for each in rng.choices(banks.sharings(tile.part) or [None]) if each]
    for job, (tile, each) in {large.tiled(*pair): pair for pair in tried if pair}.items():
        counts = choosing.count(tile, each.instructions, each.passes, each.threads)
        yield Candidate("tiled", counts._asdict(), job)


def forget_compiled_calls() -> None:
    cache.clear()


@contextlib.contextmanager
def planner(**behaviour: Any) -> Iterator[mock.Mock]:
    """Replaces the planner of large problems with a mock."""
    forget_compiled_calls()
    with mock.patch.object(large, "plan", **behaviour) as plan:
        yield plan
    plan.assert_called()


def start_worker(lock: Any) -> None:
    """Workers plan and compile side by side, and take turns on the GPU."""
    from patchfold.cli.bench.cuda import CudaRig

    global gpu_lock, rig
    gpu_lock, rig = lock, CudaRig("cuda", rounds=3)


def seconds_of(call) -> float:
    return statistics.median(rig.seconds(call) for _ in range(rig.rounds))


def measure_problem(workload: Workload, direction: str) -> dict[str, Any]:
    import torch

    rng, data = random.Random(workload.use + direction), workload.data(direction)
    with gpu_lock:
        torch.cuda.empty_cache()
        data = rig.place(data)
    out, image = data.new_empty(workload.shapes(direction)[1]), data.new_empty(workload.shape)
    call = functools.partial(workload.run, direction, data, out=out)
    with planner(side_effect=InterruptedError) as plan, contextlib.suppress(InterruptedError):
        call()
    problem, dimensions, ruled, shared_bytes = plan.call_args.args
    direct = list(direct_candidates(problem, dimensions, ruled, rng))
    limit = HOPELESS * min(traffic.cycles(MODELS["direct"], each.counts) for each in direct)
    tiled = tiled_candidates(problem, shared_bytes, rng)
    candidates = direct + [each for each in tiled if traffic.cycles(MODELS["tiled"], each.counts) < limit]
    for each in candidates:
        with planner(return_value=each.job):
            workload.plan.explain(image)  # It compiles the kernel, and launches nothing.
    record, expected = {"direct": [], "tiled": []}, None
    with gpu_lock:
        for model, counts, job in candidates:
            out.fill_(1)
            with planner(return_value=job):
                call()
                sample = {**counts, "seconds": seconds_of(call)}
            record[model].append({name: float(f"{number:.3g}") for name, number in sample.items()})
            expected = out.clone() if expected is None else expected
            assert out.equal(expected), f"two kernels disagree on {direction} of {workload.use}"
        (copy,) = rig.probes
        copy_rate = round(copy.moved / seconds_of(copy.call), -9)
    return {"problem": workload.use, "direction": direction, "copy_rate": copy_rate, **record}


def measure(path: Path, seconds: float, problems: int, seed: int) -> None:
    """Writes a line of JSON for each problem and direction, until the time is up."""
    deadline, context = time.monotonic() + seconds, multiprocessing.get_context("spawn")
    workloads = itertools.islice((w for n in itertools.count(seed) for w in sweep.problems(n)), problems)
    workers = max(1, os.cpu_count() - 1)
    pool = concurrent.futures.ProcessPoolExecutor(workers, context, start_worker, (context.Lock(),))
    futures = [pool.submit(measure_problem, w, direction) for w in workloads for direction in DIRECTIONS]
    failures = 0
    with lzma.open(path, "wt") as file, contextlib.suppress(TimeoutError):
        for future in concurrent.futures.as_completed(futures, deadline - time.monotonic()):
            if future.exception() is None:
                print(json.dumps(future.result()), file=file)
                continue
            traceback.print_exception(future.exception())
            if (failures := failures + 1) == MOST_FAILURES:
                break
    pool.shutdown(cancel_futures=True)


def bias_of(record: dict[str, Any]) -> float:
    return choosing.direct_bias(record["direction"] == "col2im", record["direct"][0]["least_bytes"])


def load(path: Path) -> dict[str, dict[str, np.ndarray]]:
    """For each model, an array for each count, and the cycles, call number and fold of each kernel."""
    with lzma.open(path, "rt") as file:
        records = [json.loads(line) for line in file]
    # The models' clock is set by the time of a copy.
    clock = search._CYCLES_PER_BYTE * statistics.median(record["copy_rate"] for record in records)
    # Both directions of a problem are held out together.
    folds = {name: at % FOLDS for at, name in enumerate(sorted({each["problem"] for each in records}))}
    tables = {}
    for model in MODELS:
        rows = [
            {**sample, "cycles": sample["seconds"] * clock, "call": at, "fold": folds[record["problem"]]}
            | {"bias": bias_of(record) if model == "tiled" else 1}
            | {"idle": search.idle_waves(record["direction"] == "col2im")}
            for at, record in enumerate(records)
            for sample in record[model]
        ]
        tables[model] = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    return tables


def predict(units, table: dict[str, np.ndarray]) -> np.ndarray:
    """The planner's formula, for all kernels at once."""
    cycles = np.cbrt(sum(sum(table[name] * each for name, each in unit.items()) ** 3 for unit in units))
    return cycles * (1 + table["idle"] / table.get("waves", math.inf))


def refit(units, table: dict[str, np.ndarray], rows: Any = slice(None)) -> tuple[dict[str, float], ...]:
    """Positive weights with the least relative error. Errors beyond a tenth count only linearly."""
    from scipy.optimize import least_squares

    def named(logs: np.ndarray) -> tuple[dict[str, float], ...]:
        weights = iter(np.exp(logs).tolist())
        return tuple({name: next(weights) for name in unit} for unit in units)

    def errors(logs: np.ndarray) -> np.ndarray:
        return np.log(predict(named(logs), table) / table["cycles"])[rows]

    start = np.log([weight for unit in units for weight in unit.values()])
    found = least_squares(errors, start, bounds=(start - 7, start + 7), loss="soft_l1", f_scale=0.1)
    return tuple({name: float(f"{each:.2g}") for name, each in unit.items()} for unit in named(found.x))


def held_out(units, table: dict[str, np.ndarray]) -> np.ndarray:
    """Each kernel's cycles, by weights that were fitted to the other folds."""
    each = [predict(refit(units, table, table["fold"] != fold), table) for fold in range(FOLDS)]
    return np.choose(table["fold"], each)


def report(name: str, predicted: np.ndarray, cycles: np.ndarray, calls: np.ndarray, bias: Any = 1) -> None:
    """Regret is the time of the kernel that the model picks over that of the fastest one measured."""
    errors = np.exp(np.abs(np.log(predicted / cycles))) - 1
    groups = [calls == call for call in np.unique(calls)]
    regrets = [cycles[own][np.argmin((predicted / bias)[own])] / cycles[own].min() for own in groups]
    print(
        f"| {name} | {len(cycles)} | {len(groups)} | {np.median(errors):.1%} | "
        f"{np.quantile(errors, 0.9):.1%} "
        f"| {statistics.geometric_mean(regrets):.3f} | {np.quantile(regrets, 0.9):.2f} | {max(regrets):.2f} |"
    )


def fit(path: Path) -> None:
    tables = load(path)
    for model, units in MODELS.items():
        print(
            f"# {model}\n_CYCLES = (",
            *(f"    {json.dumps(u)}," for u in refit(units, tables[model])),
            sep="\n",
        )
        print(")\n")
    print("| model, weights | kernels | calls | median error | 90% | geomean regret | 90% | worst |")
    print("|---" + "|--:" * 7 + "|")
    cycles, calls, bias = (
        np.concatenate([each[name] for each in tables.values()]) for name in ("cycles", "call", "bias")
    )
    for weights, method in (("source", predict), ("refitted", held_out)):
        predicted = [method(MODELS[model], table) for model, table in tables.items()]
        for (model, table), each in zip(tables.items(), predicted, strict=True):
            report(f"{model}, {weights}", each, table["cycles"], table["call"])
        report(f"both, {weights}", np.concatenate(predicted), cycles, calls, bias)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("step", choices=["measure", "fit"])
    parser.add_argument("data", nargs="?", type=Path, default=DATA)
    parser.add_argument("--seconds", type=float, default=150, help="the time limit of measure")
    parser.add_argument("--problems", type=int, default=250, help="each is measured in both directions")
    parser.add_argument("--seed", type=int, default=1000, help="the first for `sweep.problems`")
    options = parser.parse_args()
    if options.step == "measure":
        measure(options.data, options.seconds, options.problems, options.seed)
    else:
        fit(options.data)


if __name__ == "__main__":
    main()

"""Random calls on one backend: of im2col and col2im, bit for bit, or of the other families, to rounding.

    python tests/fuzz.py --backend cpu --cases 100000 --seed 1 --jobs 16
    python tests/fuzz.py --backend cpu --only 1.37.5
    python tests/fuzz.py --operators chosen --cases 1000
    python tests/fuzz.py --operators weighted --backend opencl --cases 1000

A case is named SEED.FAMILY.MEMBER, and that name determines it. The exit status is 1 if any case failed.
"""

import argparse
import collections
import contextlib
import faulthandler
import hashlib
import importlib.util
import itertools
import math
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from support import chosen, differential, families, kinds, reductions, weighted_families

import patchfold as pf
from patchfold import devices
from patchfold.devices import disk_cache

# Host arrays are often packed on their way to a GPU, so only these bring every stride to its kernels.
_DEVICE_ARRAYS = {"cuda": "cupy", "opencl": "pyopencl"}
_HUNG_SECONDS = 120
_MOST_FAILURES = 20
# For each family of operators: what draws its calls, and what checks them.
_OPERATORS = {
    "columns": (families, differential),
    "chosen": (chosen, chosen),
    "reductions": (reductions, reductions),
    "weighted": (weighted_families, weighted_families),
}


class Batch(NamedTuple):
    """Members of one family, which one worker runs."""

    family: str
    members: range


class Outcome(NamedTuple):
    verdict: str  # "agreed", "refused", "failed" or "crashed"
    detail: str = ""
    kernels: tuple = ()


def draw_family(name, flags):
    return _OPERATORS[flags.operators][0].family(name, flags.backend, flags.arrays)


def batches(flags):
    if flags.only:
        name, _, index = flags.only.rpartition(".")
        yield Batch(name, range(int(index), int(index) + 1))
        return
    left = flags.cases
    for number in itertools.count():
        if left <= 0:
            return
        name = f"{flags.seed}.{number}"
        count = min(left, flags.members or draw_family(name, flags).members)
        left -= count
        yield Batch(name, range(count))


def attempt(family, index, flags):
    (draws, checks), backend = _OPERATORS[flags.operators], flags.backend
    try:
        checks.check(family, draws.member(family, index), backend)
    except Exception as error:
        if isinstance(error, pf.DTypeError) and backend in ("opencl", "gles") and "lacks" in str(error):
            return Outcome("refused")
        return Outcome("failed", traceback.format_exc(-3))
    return Outcome("agreed")


def record_kernels(backend):
    """A list that gets a digest of each kernel's source as it is compiled or loaded."""
    digests = []
    owner, name = (
        (disk_cache, "compiled") if backend == "cpu" else (devices.load(backend)._Runtime, "compile")
    )
    original = getattr(owner, name)

    def recorded(*arguments):
        texts = [each for each in arguments if isinstance(each, str | tuple)]
        digests.append(hashlib.sha256(repr(texts).encode()).digest())
        return original(*arguments)

    setattr(owner, name, recorded)
    return digests


def serve(pipe, flags, deadline, prepare):
    """A worker. It answers a batch with an outcome for each member, and stops at the deadline.

    If a case crashes or hangs, it prints its stack and ends.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    faulthandler.enable()
    prepare()
    kernels = record_kernels(flags.backend)
    for batch in iter(pipe.recv, None):
        family = draw_family(batch.family, flags)
        with _OPERATORS[flags.operators][1].conditions(family, flags.backend):
            for index in batch.members:
                if time.time() > deadline:
                    pipe.send(None)
                    return
                faulthandler.dump_traceback_later(_HUNG_SECONDS, exit=True)
                outcome = attempt(family, index, flags)
                pipe.send(outcome._replace(kernels=tuple(kernels)))
                kernels.clear()


class Worker:
    def __init__(self, *arguments):
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, *arguments), daemon=True)
        self.process.start()
        theirs.close()

    def fileno(self):
        return self.pipe.fileno()

    def give(self, batch):
        self.batch = batch
        with contextlib.suppress(ConnectionError):  # `receive` finds that it has died.
            self.pipe.send(batch)

    def receive(self):
        """The next case's name, and its outcome; None if time ran out first."""
        family, members = self.batch
        self.batch = Batch(family, members[1:])
        try:
            outcome = self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            code = self.process.exitcode
            how = f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"status {code:#x}"
            outcome = Outcome("crashed", how)
        return f"{family}.{members[0]}", outcome

    def stop(self):
        self.process.kill()
        self.process.join()
        self.pipe.close()


def outcomes(flags, prepare):
    """Each case's name and outcome. A failure ends its family, and its worker, whose state is in doubt."""
    deadline, waiting, workers = time.time() + flags.seconds, batches(flags), []

    def employ(worker=None):
        batch = next(waiting, None) if time.time() < deadline else None
        if batch:
            workers.append(worker or Worker(flags, deadline, prepare))
            workers[-1].give(batch)
        elif worker:
            worker.stop()

    try:
        for _ in range(flags.jobs):
            employ()
        while workers:
            for worker in multiprocessing.connection.wait(workers):
                name, outcome = worker.receive()
                if outcome:
                    yield name, outcome
                if outcome is None or outcome.detail:
                    workers.remove(worker)
                    worker.stop()
                    employ()
                elif not worker.batch.members:
                    workers.remove(worker)
                    employ(worker)
    finally:
        for worker in workers:
            worker.stop()


def report_failure(name, outcome, flags):
    family_name, _, index = name.rpartition(".")
    family = draw_family(family_name, flags)
    member = _OPERATORS[flags.operators][0].member(family, int(index))
    print(f"\ncase {name} {outcome.verdict}: {outcome.detail}\n{family}\n{member}")
    options = f"--backend {flags.backend} --arrays {','.join(flags.arrays)} --only {name}"
    print(f"reproduce: python tests/fuzz.py --operators {flags.operators} {options}", flush=True)


def run(flags, prepare):
    counts, kernels, start = collections.Counter(), set(), time.time()
    with contextlib.suppress(KeyboardInterrupt), contextlib.closing(outcomes(flags, prepare)) as results:
        for name, outcome in results:
            counts[outcome.verdict] += 1
            kernels.update(outcome.kernels)
            if outcome.detail:
                report_failure(name, outcome, flags)
            if counts["failed"] + counts["crashed"] >= _MOST_FAILURES:
                break
    asked = 1 if flags.only else flags.cases
    verdicts = ", ".join(f"{counts[each]} {each}" for each in ("agreed", "refused", "failed", "crashed"))
    print(
        f"{flags.backend} ({', '.join(flags.arrays)}): ran {counts.total()} of {asked} "
        f"cases in {time.time() - start:.0f} s, with {len(kernels)} distinct kernels: {verdicts}"
    )
    return int(counts["failed"] + counts["crashed"] > 0)


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--backend", choices=[b for b in devices.BACKENDS if b != "reference"], default="cpu")
    parser.add_argument("--operators", choices=list(_OPERATORS), default="columns")
    parser.add_argument("--cases", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=pf.get_num_threads(), help="worker processes")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no case after this long")
    parser.add_argument("--members", type=int, help="cases in each family; fewer try more kernels, slowly")
    parser.add_argument("--arrays", type=lambda text: text.split(","), help="kinds, as in numpy,torch_cuda")
    parser.add_argument("--only", metavar="CASE", help="run this case alone")
    flags = parser.parse_args(arguments)
    status = devices.load(flags.backend).status()
    if not status.available:
        parser.error(f"{flags.backend} is unavailable: {status.detail}")
    own = _DEVICE_ARRAYS.get(flags.backend)
    flags.arrays = flags.arrays or ["numpy", *([own] if own and importlib.util.find_spec(own) else [])]
    reached = [target.name for target in kinds.TARGETS if target.backend == flags.backend]
    if not set(flags.arrays) <= set(reached):
        parser.error(f"{flags.backend} takes these arrays: {','.join(reached)}")
    return flags


def main(arguments=None, prepare=tuple):
    """Each worker calls ``prepare`` first."""
    flags = parse(arguments)
    with tempfile.TemporaryDirectory(prefix="patchfold-fuzz-") as folder:
        caches = ("PATCHFOLD_CACHE_DIR", "POCL_CACHE_DIR", "MESA_SHADER_CACHE_DIR", "CUDA_CACHE_PATH")
        settings = {name: str(Path(folder, name.lower())) for name in caches}
        with mock.patch.dict(os.environ, settings, PYOPENCL_NO_CACHE="1", OPENBLAS_NUM_THREADS="1"):
            return run(flags, prepare)


if __name__ == "__main__":
    sys.exit(main())

"""The benchmark's results as a table, as JSON and as a chart."""

import dataclasses
import json
import statistics
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from patchfold.cli.bench.measure import Result
from patchfold.cli.bench.workloads import DIRECTIONS

_COLOURS = {"im2col": "#2a6fb0", "col2im": "#e08a2c"}


def compared(results: list[Result]) -> list[str]:
    """The peers that ran on any case, and "fastest" if there are several."""
    names = list(dict.fromkeys(name for result in results for name in result.peers))
    return [*names, "fastest"] if len(names) > 1 else names


def summary(results: list[Result]) -> dict[str, dict[str, float]]:
    columns = {"of_limit": [result.of_limit for result in results]}
    for name in compared(results):
        columns[name] = [ratio for result in results if (ratio := result.speedup(name))]
    return {
        name: {
            "geometric_mean": statistics.geometric_mean(ratios),
            "worst": min(ratios),
            "cases": len(ratios),
        }
        for name, ratios in columns.items()
    }


def duration(seconds: float) -> str:
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} µs"


def show(table: Table) -> None:
    """A table is never squeezed to the terminal's width: that would cut figures short."""
    Console(width=1000, highlight=False).print(table)


def print_table(results: list[Result], described: bool) -> None:
    names, totals = compared(results), summary(results)
    tensor = ["fresh tensor"] if results[0].fresh_tensor else []
    table = Table("workload", "direction", box=None, pad_edge=False)
    for heading in ("limit", "out=", "of limit", "fresh", *tensor, *(f"vs {name}" for name in names)):
        table.add_column(heading, justify="right")
    for result in results:
        ratios = ("-" if ratio is None else f"{ratio:.2f}×" for ratio in map(result.speedup, names))
        times = (
            duration(result.limit),
            duration(result.into_out),
            f"{result.of_limit:.2f}",
            *map(duration, filter(None, (result.fresh, result.fresh_tensor))),
        )
        label = f"{result.workload.name} {result.workload.use}" if described else result.workload.name
        table.add_row(label, result.direction, *times, *ratios)
    for key in ("geometric_mean", "worst"):
        ratios = (f"{totals[name][key]:.2f}×" for name in names)
        share, untimed = f"{totals['of_limit'][key]:.2f}", [""] * (1 + len(tensor))
        table.add_row(key.replace("_", " "), "", "", "", share, *untimed, *ratios, style="bold")
    show(table)
    for kind in results[0].rates:
        rates = [result.rates[kind] / 1e9 for result in results]
        print(f"{kind} rate: {statistics.median(rates):.0f} GB/s (from {min(rates):.0f} to {max(rates):.0f})")
    for result in results:
        for name, reason in result.skipped.items():
            print(f"{name} skipped {result.direction} of {result.workload.name}: {reason}")


def write_json(path: Path, setup: dict[str, Any], results: list[Result]) -> None:
    cases = [{**dataclasses.asdict(result), "of_limit": result.of_limit} for result in results]
    path.write_text(json.dumps({**setup, "summary": summary(results), "cases": cases}, indent=1) + "\n")


def draw_chart(path: Path, title: str, results: list[Result]) -> None:
    from matplotlib.figure import Figure

    names = list(dict.fromkeys(result.workload.name for result in results))
    peer = compared(results)[-1:]
    figure = Figure(figsize=(5 + 4 * len(peer), 1.6 + 0.32 * len(names)), layout="constrained")
    panels = figure.subplots(1, 1 + len(peer), sharey=True, squeeze=False)[0]
    labels = [
        "share of the memory limit",
        *(f"times the speed of {'the fastest peer' if name == 'fastest' else name}" for name in peer),
    ]
    for panel, label, name in zip(panels, labels, [None, *peer], strict=True):
        for shift, direction in zip((-0.2, 0.2), DIRECTIONS, strict=True):
            cases = [result for result in results if result.direction == direction]
            ratios = [result.of_limit if name is None else result.speedup(name) or 0 for result in cases]
            if cases:
                rows = [names.index(result.workload.name) + shift for result in cases]
                bars = panel.barh(rows, ratios, 0.4, color=_COLOURS[direction], label=direction)
                panel.bar_label(bars, fmt="%.2f" if name is None else "%.1f", padding=2, fontsize=7)
        panel.axvline(1, color="grey", linewidth=0.8, zorder=0)
        panel.set_xlabel(label)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(names)), names)
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.suptitle(title, fontsize=10)
    figure.savefig(path, dpi=110)

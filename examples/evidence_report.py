"""Turns what evidence.py has measured so far into tables and figures."""

import json
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from matplotlib.figure import Figure

import aa_kernels as aa

METHODS = {
    "none": "Baseline",
    "blurpool": "BlurPool",
    "gfc": "GFC",
    "aa_resnet": "aa_resnet",
    "aps": "APS",
}
SEEDS = (0, 1, 2)

_CURVE_PAIRS = {
    "fused, float64": ("fused64", "reference64"),
    "fused, float32": ("fused32", "reference32"),
    "control, float32": ("nudged32", "reference32"),
}


def write_report(output: Path) -> str:
    results = {path.stem: json.loads(path.read_text()) for path in output.glob("*.json")}
    runs = {method: [results.get(f"compare-{method}-{s}") for s in SEEDS] for method in METHODS}
    sections = []
    if all(all(each) for each in runs.values()):
        sections.append(_comparison(runs, results.get("timing"), output / "shifts.png"))
    if adapted := [results[name] for name in sorted(results) if name.startswith("adapt-")]:
        sections.append(_adaptation(adapted))
    if "curves" in results:
        sections.append(_curves(results["curves"], output / "loss_curves.png"))
    if "arsenic" in results:
        sections.append(_arsenic(**results["arsenic"]))
    report = "\n\n".join(sections)
    (output / "report.md").write_text(report + "\n", encoding="utf-8")
    return report


def _table(rows: list[list[str]]) -> str:
    return "\n".join(
        f"| {' | '.join(row)} |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    )


def _comparison(runs: dict[str, list[Any]], timing: dict[str, float] | None, figure: Path) -> str:
    circular = ["Circular consistency", "Circular fidelity"]
    rows = [["Method", "Accuracy", "Consistency", "Fidelity", *circular, "Step"]]
    sweeps = {}
    for method, seeds in runs.items():
        columns = zip(*(run["zeros"]["4"] + run["circular"][1:] for run in seeds))
        cells = [f"{100 * fmean(each):.2f} ± {100 * stdev(each):.2f}" for each in columns]
        rows.append([METHODS[method], *cells, f"{timing[method]:.0f} ms" if timing else "untimed"])
        sweeps[METHODS[method]] = {
            int(size): aa.metrics.Scores(*map(fmean, zip(*(run["zeros"][size] for run in seeds))))
            for size in seeds[0]["zeros"]
        }
    aa.metrics.plot(sweeps, figure)
    return _table(rows)


def _adaptation(seeds: list[dict[str, list[float]]]) -> str:
    rows = [["Model", "Accuracy", "Consistency", "Fidelity"]]
    for stage in seeds[0]:
        columns = zip(*(run[stage] for run in seeds))
        rows.append([stage, *(", ".join(f"{100 * v:.1f}" for v in each) for each in columns)])
    return _table(rows)


def _curves(losses: dict[str, list[float]], path: Path) -> str:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(losses["reference32"], color="0.7", linewidth=3, label="reference, float32")
    left.plot(losses["fused32"], color="C1", linewidth=1, label="fused, float32")
    rows = [["Against the reference", "Largest gap in loss", "Mean gap"]]
    for label, (ours, theirs) in _CURVE_PAIRS.items():
        gaps = [abs(a - b) for a, b in zip(losses[ours], losses[theirs])]
        right.plot(gaps, ".", markersize=3, label=label)
        rows.append([label, f"{max(gaps):.1e}", f"{fmean(gaps):.1e}"])
    right.set_yscale("symlog", linthresh=1e-16)
    right.set_yticks([0, *(10.0**power for power in range(-14, 0, 3))])
    right.set_ylim(bottom=0)
    for axes, quantity in ((left, "training loss"), (right, "gap to the reference's loss")):
        axes.set(xlabel="step", ylabel=quantity)
        axes.legend()
    figure.savefig(path)
    return _table(rows)


def _arsenic(scores: list[float], loss: list[float], exponent: list[float]) -> str:
    return (
        f"ArsenicNetPlus: loss {loss[0]:.2f} over the first 10 steps and {loss[1]:.2f} over the "
        f"last; {aa.metrics.Scores(*scores)}; its {len(exponent)} exponents went from 1 to between "
        f"{min(exponent):.4f} and {max(exponent):.4f}"
    )

"""Measurements as text: a line while running, and Markdown tables afterwards."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from .contenders import COMPILED_PEERS, CONTENDERS, PEERS
from .results import Measurement, Results
from .targets import is_met
from .workloads import DTYPES, LAYOUTS, OPS, PASSES

Rows = Sequence[Measurement]
Figure = Callable[[Measurement], float | None]

TIMES = "\N{MULTIPLICATION SIGN}"
PASS_NAMES = {"forward": "forward", "backward": "forward + backward"}
VERDICTS = {True: "met", False: "MISSED", None: "-"}


def _gigabytes_per_second(row: Measurement) -> float:
    return row.minimum_bytes / row.seconds["ours"] / 1e9


def _gigaflops(row: Measurement) -> float | None:
    return row.flops / row.seconds["ours"] / 1e9 or None


def _percent_of_peak(row: Measurement) -> float | None:
    return 100 * row.flops / row.seconds["ours"] / row.matmul_peak if row.flops else None


def _memory_ratio(row: Measurement) -> float | None:
    theirs = row.peak_bytes.get(row.fastest(PEERS) or "")
    return row.peak_bytes["ours"] / theirs if theirs else None


def _over(name: str) -> Figure:
    return lambda row: row.speedup(name)


FIGURES: dict[str, Figure] = {
    "GB/s": _gigabytes_per_second,
    "GFLOP/s": _gigaflops,
    "% of matmul peak": _percent_of_peak,
    "Peak memory / peer's": _memory_ratio,
}


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f}"


def one_line(row: Measurement) -> str:
    ratios = [f"{name} {_number(row.speedup(name))}x" for name in row.seconds if name != "ours"]
    return f"{row.seconds['ours'] * 1e3:.3g} ms, {', '.join(ratios)}; {VERDICTS[is_met(row)]}"


def geometric_mean(rows: Rows, figure: Figure) -> float | None:
    values = [value for value in map(figure, rows) if value]
    return statistics.geometric_mean(values) if values else None


def _mean_and_range(rows: Rows, figure: Figure) -> str:
    values = [value for value in map(figure, rows) if value]
    mean = _number(geometric_mean(rows, figure))
    return f"{mean} ({_number(min(values))} to {_number(max(values))})" if values[1:] else mean


def write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def markdown_table(lines: Iterable[dict[str, str]]) -> str:
    """A Markdown table, without the columns that are empty."""
    lines = list(lines)
    columns = [name for name in lines[0] if any(line[name] != "-" for line in lines)]
    cells = [columns, ["---"] * len(columns), *([line[name] for name in columns] for line in lines)]
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def _sections(results: Results, table: Callable[[list[Rows]], str]) -> str:
    """A table for each batch size and dtype, from rows grouped by op, layout and pass."""
    sections: dict[str, dict[tuple[str, ...], list[Measurement]]]
    sections = defaultdict(lambda: defaultdict(list))
    for row in sorted(results.rows.values(), key=_order):
        title = f"Batch {row.batch}, {row.dtype}"
        sections[title][row.op, row.variant, row.layout, row.passes].append(row)
    parts = [", ".join(f"{name}: {value}" for name, value in results.machine.items()) + "."]
    for title, groups in sections.items():
        parts += [f"### {title}", table(list(groups.values()))]
    return "\n\n".join(parts) + "\n"


def _order(row: Measurement) -> tuple[int | str, ...]:
    setting = LAYOUTS.index(row.layout), PASSES.index(row.passes)
    return -row.batch, DTYPES.index(row.dtype), row.variant, OPS.index(row.op), *setting


def _labels(row: Measurement) -> dict[str, str]:
    op = f"{row.op} {row.variant.replace('_', ' ').strip()}".strip()
    return {"Op": op, "Layout": row.layout, "Pass": PASS_NAMES[row.passes]}


def summary(results: Results) -> str:
    """Geometric means over the shapes."""

    def line(rows: Rows) -> dict[str, str]:
        verdicts = [verdict for verdict in map(is_met, rows) if verdict is not None]
        others = ("plain", "shift_first", "blur_conv2d", "copy", "reference")
        figures = {f"{TIMES} {name}": _over(name) for name in others} | FIGURES
        return {
            **_labels(rows[0]),
            f"{TIMES} fastest peer": _mean_and_range(rows, _over("peer")),
            **{name: _number(geometric_mean(rows, figure)) for name, figure in figures.items()},
            "Targets met": f"{sum(verdicts)} of {len(verdicts)}" if verdicts else "-",
        }

    def table(groups: list[Rows]) -> str:
        rows = [row for group in groups for row in group]
        eager_only = sum(row.fastest(COMPILED_PEERS) is None for row in rows)
        note = f"\n\n{eager_only} of these {len(rows)} measurements have no `torch.compile` peer."
        return markdown_table(map(line, groups)) + (note if eager_only else "")

    return _sections(results, table)


def details(results: Results) -> str:
    """Every row, with its speed-up over every contender."""

    def line(row: Measurement) -> dict[str, str]:
        peak = row.peak_bytes.get("ours")
        return {
            **_labels(row),
            "Shape": row.shape,
            "ms": f"{row.seconds['ours'] * 1e3:.3g}",
            **{f"{TIMES} {name}": _number(row.speedup(name)) for name in CONTENDERS},
            **{name: _number(figure(row)) for name, figure in FIGURES.items()},
            "Peak MB": _number(None if peak is None else peak / 1e6),
            "Target": VERDICTS[is_met(row)],
        }

    return _sections(
        results, lambda groups: markdown_table(line(row) for rows in groups for row in rows)
    )

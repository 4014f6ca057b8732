"""Measurements, and the JSON files in which partial runs add up."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from .contenders import EAGER_PEERS, PEERS

GROUPS = {"peer": PEERS, "eager_peer": EAGER_PEERS}


@dataclass
class Measurement:
    op: str
    variant: str
    shape: str
    batch: int
    dtype: str
    layout: str
    passes: str
    device: str
    seconds: dict[str, float]  # by contender
    minimum_bytes: int
    flops: int
    matmul_peak: float
    peak_bytes: dict[str, int] = field(default_factory=dict)  # of ours and of the fastest peer

    def fastest(self, names: Iterable[str]) -> str | None:
        timed = [name for name in names if name in self.seconds]
        return min(timed, key=self.seconds.__getitem__, default=None)

    def speedup(self, over: str) -> float | None:
        """How many times faster ours is than a contender, or than the fastest of a group."""
        name = self.fastest(GROUPS.get(over, (over,)))
        return None if name is None else self.seconds[name] / self.seconds["ours"]


@dataclass
class Results:
    path: Path
    machine: dict[str, str]
    rows: dict[str, Measurement] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> "Results":
        saved = json.loads(path.read_text())
        rows = {name: Measurement(**row) for name, row in saved["rows"].items()}
        return cls(path, saved["machine"], rows)

    def merge(self, other: "Results") -> None:
        """Takes the other file's rows, which replace those of the same name."""
        if other.machine != self.machine:
            raise ValueError(
                f"{other.path} was measured on {other.machine}, not on {self.machine}; "
                "keep the two in separate files"
            )
        self.rows |= other.rows

    def record(self, name: str, measurement: Measurement) -> None:
        """Saves at once, so that an interrupted run keeps its rows."""
        self.rows[name] = measurement
        rows = {name: asdict(row) for name, row in self.rows.items()}
        self.path.parent.mkdir(parents=True, exist_ok=True)
        draft = self.path.with_suffix(".tmp")
        draft.write_text(json.dumps({"machine": self.machine, "rows": rows}))
        draft.replace(self.path)

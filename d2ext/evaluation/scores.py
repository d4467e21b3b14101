"""The result of an evaluation, whatever its protocol."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from d2ext.evaluation.curves import Curve
from d2ext.evaluation.matching import Overlaps
from d2ext.records import Detections, Scene

Figures = dict[str, float | None]
"""None stands for a figure that is not defined, such as the AP of a class without objects."""


@dataclass(frozen=True)
class Scores:
    """Figures, and the protocol without which they cannot be compared.

    Attributes:
        summary: Over all classes. "AP50" is the area AP that models are chosen by, and "mAP" the
            11-point AP that DOTA reports.
        tables: By the title of their first column, rows of figures by name.
        curves: Per known class, at IoU 0.5.
        overall: All known classes as one ranking.
    """

    protocol: str
    summary: Figures
    tables: dict[str, dict[str, Figures]]
    curves: dict[str, Curve]
    overall: Curve
    overlaps: Overlaps

    @property
    def ap50(self) -> float:
        return self.summary["AP50"] or 0.0

    def to_json(self) -> dict[str, Any]:
        return {**self.summary, **self.tables, "protocol": self.protocol}

    def __str__(self) -> str:
        blocks = []
        for title, rows in self.tables.items():
            lines = list(rows.items())
            if title == "classes" and len(lines) > 1:
                lines.append(("mean", {key: self.summary.get(key) for key in lines[0][1]}))
            blocks.append(format_table(title, lines))
        return "\n\n".join([*blocks, f"Protocol: {self.protocol}"])


class Scorer(Protocol):
    """An evaluation protocol."""

    def __call__(
        self, scenes: Sequence[Scene], results: Mapping[str, Detections], classes: Sequence[str]
    ) -> Scores:
        """Score the detections, given by scene name, on the labeled `scenes`."""
        ...


def mean_of(values: Iterable[float | None]) -> float | None:
    defined = [value for value in values if value is not None]
    return sum(defined) / len(defined) if defined else None


def format_table(title: str, rows: Sequence[tuple[str, Figures]]) -> str:
    cells = [[title, *(rows[0][1] if rows else ())]]
    cells += [[name, *map(format_figure, figures.values())] for name, figures in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join([name.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])
        for name, *rest in cells
    )


def format_figure(value: float | None) -> str:
    return "-" if value is None else str(value) if isinstance(value, int) else f"{value:.2f}"

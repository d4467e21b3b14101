"""The table, and the JSON file."""

import json
from collections.abc import Sequence
from pathlib import Path

from benchmarks.rows import ROWS
from benchmarks.turns import Outcome, Timing
from d2ext.atomic import atomic_output

_HEADINGS = (
    "Row", "Peer", "Ours, s", "Peer, s", "Ratio", "Target", "Per view",
    "Ours in float32, s", "Ratio in float32", "GFLOP/s", "Of matrix products",
)  # fmt: skip


def update_json(path: Path, outcome: Outcome) -> None:
    """Replace one row's figures, and keep the others."""
    rows = json.loads(path.read_text()) if path.exists() else {}
    rows[outcome.row.name] = {"ours": outcome.ours.seconds, "peer": outcome.peer.seconds}
    with atomic_output(path) as draft:
        draft.write_text(json.dumps({n: rows[n] for n in ROWS if n in rows}, indent=2) + "\n")


def details(outcome: Outcome) -> str:
    """Return each side's repeats and facts."""
    sides = {"ours": outcome.ours, "float32": outcome.float32, "peer": outcome.peer}
    return "\n".join(f"  {name:8}{_line(timing)}" for name, timing in sides.items() if timing)


def table(outcomes: Sequence[Outcome]) -> str:
    """Return a Markdown table that also reads well in a terminal."""
    lines = [_HEADINGS, *map(_cells, outcomes)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, tuple("-" * width for width in widths))
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _line(timing: Timing) -> str:
    facts = (f"{k} {len(v) if isinstance(v, list) else v}" for k, v in timing.facts.items())
    return f"{' '.join(f'{x:.3g}' for x in timing.repeats)} s; {', '.join(facts)}"


def _cells(outcome: Outcome) -> tuple[str, ...]:
    row, ours, peer = outcome.row, outcome.ours.seconds, outcome.peer.seconds
    ratio = peer / ours
    network = ("",) * 4
    if outcome.float32:
        rate, float32 = outcome.flops / ours, outcome.float32.seconds
        share = f"{rate / outcome.matmul_rate:.0%} of {outcome.matmul_rate / 1e9:.0f}"
        network = (f"{float32:.3g}", f"{peer / float32:.2f}", f"{rate / 1e9:.0f}", share)
    return (
        row.name,
        row.peer,
        f"{ours:.3g}",
        f"{peer:.3g}",
        f"{ratio:.2f}",
        f"{row.target:g}{', missed' * (ratio < row.target)}",
        f"{ratio * row.views[0] / row.views[1]:.2f}" if row.views else "",
        *network,
    )

"""The `tile` row, in which each side is a whole command, from its start to its exit."""

import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import mkdtemp

from benchmarks.task import Facts, Job, Task


def splitting(job: Job, command: Callable[[Path, Path], Sequence[object]]) -> Task:
    """Time a command that cuts the scenes of one folder into another, which is empty."""

    def run() -> Path:
        out = Path(mkdtemp(dir=job.scratch))
        words = [str(word) for word in command(job.path("scenes"), out)]
        subprocess.run(words, check=True, stdin=subprocess.DEVNULL)
        return out

    def facts(out: Path) -> Facts:
        sizes = [file.stat().st_size for file in (out / "images").iterdir()]
        return {"tiles": len(sizes), "MB": round(sum(sizes) / 1e6)}

    return Task(run, facts)

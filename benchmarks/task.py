"""What a worker is given, and what it makes of it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Facts = dict[str, Any]

DOTA_CLASSES = (
    "plane", "baseball-diamond", "bridge", "ground-track-field", "small-vehicle", "large-vehicle",
    "ship", "tennis-court", "basketball-court", "storage-tank", "soccer-ball-field", "roundabout",
    "harbor", "swimming-pool", "helicopter",
)  # fmt: skip
NMS_THRESHOLD = 0.1


@dataclass(frozen=True)
class Job:
    """The setting of a run, alike for both sides.

    Attributes:
        scratch: The folder with the prepared inputs, and for all outputs.
        threads: How many threads or processes a side may use.
        small: Shrink the inputs, to try out the harness.
    """

    scratch: str
    threads: int
    small: bool = False

    @property
    def tile(self) -> int:
        return 256 if self.small else 1024

    @property
    def overlap(self) -> int:
        return self.tile * 200 // 1024

    def per_tile(self, count: int) -> int:
        """Scale a count that is meant for a full-sized tile."""
        return count * self.tile**2 // 1024**2

    def path(self, name: str) -> Path:
        return Path(self.scratch, name)

    def save(self, name: str, **arrays: Any) -> None:
        np.savez(self.path(f"{name}.npz"), **arrays)

    def load(self, name: str) -> dict[str, NDArray[Any]]:
        return dict(np.load(self.path(f"{name}.npz")))


@dataclass(frozen=True)
class Task:
    """One side of a row, set up and ready.

    Attributes:
        run: The timed work.
        facts: Describes what `run` returned, untimed, so that the sides can be compared.
        warm_up: Takes the place of the first, untimed run.
    """

    run: Callable[[], Any]
    facts: Callable[[Any], Facts]
    warm_up: Callable[[], object] | None = None

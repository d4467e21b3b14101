"""The mean teacher."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from d2ext.engine.protocols import Teacher


@dataclass(frozen=True)
class EMA:
    """An exponential moving average of the student's weights and norm statistics.

    Attributes:
        window: If above 0, the average reaches back over at most this share of the teacher's
            life. That fits it to a run of any length, where a fixed momentum would leave the
            teacher of a short run near its starting point.
    """

    momentum: float = 0.9996
    window: float = 0.0

    def __post_init__(self) -> None:
        if not 0 <= self.momentum <= 1:
            raise ValueError(f"The momentum must lie between 0 and 1, got {self.momentum}.")

    @torch.no_grad()
    def __call__(self, teacher: Teacher[Any], detector: nn.Module, step: int) -> None:
        rate = 1 - self.momentum
        if self.window:
            rate = max(rate, 1 / (1 + self.window * step))
        old, new = (
            [x for x in (*network.parameters(), *network.buffers()) if x.is_floating_point()]
            for network in (teacher.detector, detector)
        )
        torch._foreach_lerp_(old, new, rate)

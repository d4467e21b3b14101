"""Ways to turn a head's channels into an angle."""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor


class AngleCoder(Protocol):
    @property
    def channels(self) -> int: ...

    def decode(self, codes: Tensor) -> Tensor:
        """Map (..., channels) codes to (...) counter-clockwise radians."""
        ...


@dataclass(frozen=True)
class PhaseShiftCoder:
    """PSC with one frequency: the codes are cosines of twice the angle, at shifted phases.

    They are continuous where the angle wraps around, and can be averaged.
    """

    channels: int = 3

    def encode(self, angle_rad: Tensor) -> Tensor:
        return torch.cos(2 * angle_rad[..., None] - self._phases(angle_rad))

    def decode(self, codes: Tensor) -> Tensor:
        phases = self._phases(codes)
        sine, cosine = (codes * phases.sin()).sum(dim=-1), (codes * phases.cos()).sum(dim=-1)
        # The gradient of atan2 is undefined at the origin.
        return torch.atan2(sine, torch.where(sine.abs() + cosine.abs() < 1e-6, 1.0, cosine)) / 2

    def _phases(self, like: Tensor) -> Tensor:
        return torch.arange(self.channels, device=like.device) * (2 * math.pi / self.channels)


@dataclass(frozen=True)
class DirectCoder:
    """One channel that is the angle itself, as in the paper's Vanilla baseline."""

    channels: int = 1

    def decode(self, codes: Tensor) -> Tensor:
        return codes[..., 0]

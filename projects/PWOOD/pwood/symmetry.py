"""The second view of symmetry learning: each labeled crop again, turned, flipped or shrunk."""

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from pwood.targets import Targets


@dataclass(frozen=True)
class ViewChange:
    """Per image: a vertical flip or none, then a turn and a zoom about the center. All (B,)."""

    sign: Tensor  # -1 if flipped, else 1
    turn_rad: Tensor  # counter-clockwise
    zoom: Tensor

    def carry_angles(self, angle_rad: Tensor, images: Tensor) -> Tensor:
        """Return the angles that the second view should show (Eq. 1)."""
        return self.sign[images] * angle_rad + self.turn_rad[images]

    def carry(self, targets: Targets, size: int) -> Targets:
        """Return the labels of the second views, numbered to follow the first in the batch."""
        images = targets.images
        points = torch.cat([targets.boxes[:, None, :2], targets.outlines], dim=1) - size / 2
        points = points @ self._matrices()[images].mT + size / 2
        degrees = self.carry_angles(targets.boxes[:, 4].deg2rad(), images).rad2deg()
        sizes = targets.boxes[:, 2:4] * self.zoom[images, None]
        boxes = torch.cat([points[:, 0], sizes, degrees[:, None]], dim=1)
        return replace(targets, images=images + len(self.sign), boxes=boxes, outlines=points[:, 1:])

    def warp(self, images: Tensor, size: int) -> Tensor:
        """Cut the second views, of `size` pixels, from the middle of (B, C, S, S) images."""
        # The inverse of a similarity is its transpose over the squared zoom.
        inverse = self._matrices().mT * (size / images.shape[-1] / self.zoom[:, None, None] ** 2)
        shape = [*images.shape[:2], size, size]
        grid = F.affine_grid(F.pad(inverse, (0, 1)), shape, align_corners=False)
        return F.grid_sample(images.float(), grid, align_corners=False)

    def _matrices(self) -> Tensor:
        cos, sin = self.turn_rad.cos() * self.zoom, self.turn_rad.sin() * self.zoom
        return torch.stack([cos, sin * self.sign, -sin, cos * self.sign], dim=1).view(-1, 2, 2)


@dataclass(frozen=True)
class ViewPolicy:
    """The odds of each change.

    Turns alone fix the angle only up to a constant, and it is the flips that tie it to the
    object's axis. A mirror, which is a flip followed by any turn, does both in every step.

    Attributes:
        rotate: A clockwise turn by 45 to 135 degrees.
        flip: A vertical flip.
        shrink: A zoom by 0.5 to 0.9, for the scale consistency of points.
        mirror: A reflection about a random axis. It is not in the paper.
    """

    rotate: float = 0.95
    flip: float = 0.05
    shrink: float = 0.0
    mirror: float = 0.0

    def __post_init__(self) -> None:
        odds = (self.rotate, self.flip, self.shrink, self.mirror)
        if min(odds) < 0 or not sum(odds):
            raise ValueError(f"Need odds of 0 or more, and one above 0, got {self}.")

    def draw(self, count: int, device: torch.device) -> ViewChange:
        odds = torch.tensor([self.rotate, self.flip, self.shrink, self.mirror], dtype=torch.float)
        choice = torch.multinomial(odds, count, replacement=True)
        rotate, flip, shrink, mirror = F.one_hot(choice, 4).T
        amount = torch.rand(count)
        sign = 1.0 - 2 * (flip + mirror)
        turn_rad = math.pi * (mirror * 2 * amount - rotate * (0.25 + amount / 2))
        zoom = 1 - shrink * (0.1 + 0.4 * amount)
        return ViewChange(sign.to(device), turn_rad.to(device), zoom.to(device))

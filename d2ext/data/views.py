"""The batches that a method trains on. Images are (B, 3, S, S) uint8 RGB."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from detectron2.structures import Instances
from torch import Tensor


@dataclass(frozen=True)
class LabeledViews:
    """Labeled crops.

    Attributes:
        instances: Per crop, `gt_boxes` (`RotatedBoxes`, unclipped), `gt_classes`, `gt_kinds` (of
            `Kind`) and `gt_outlines`. A point is a box of size zero. A horizontal box has turned
            with the image, so its angle says nothing about its object.
        labeled_area: (B, S, S), or None if everything was labeled. Elsewhere, the absence of a
            label does not mean background.
        margin: Width of a rim of context around each crop, from which a method can fill the
            corners of a turned view.
        progress: How much of the run is over, from 0 to 1.
    """

    images: Tensor
    instances: list[Instances]
    labeled_area: Tensor | None = None
    margin: int = 0
    progress: float = 0.0

    def to(self, device: torch.device) -> Self:
        area = self.labeled_area
        return replace(
            self,
            images=self.images.to(device, non_blocking=True),
            instances=[instances.to(device) for instances in self.instances],
            labeled_area=None if area is None else area.to(device, non_blocking=True),
        )


@dataclass(frozen=True)
class ViewPair:
    """Unlabeled crops twice: as they are for the teacher, and recolored for the student."""

    weak: Tensor
    strong: Tensor

    def to(self, device: torch.device) -> "ViewPair":
        return ViewPair(*(x.to(device, non_blocking=True) for x in (self.weak, self.strong)))


@dataclass(frozen=True)
class Batch:
    labeled: LabeledViews
    unlabeled: ViewPair | None

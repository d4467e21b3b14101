"""Labels and pseudo-labels, padded to the same count M for every image."""

from dataclasses import dataclass

import torch
from torch import Tensor

from d2ext.data.views import LabeledViews
from d2ext.records import Kind
from ssopdet.boxes import corners, from_corners

_MIN_VISIBLE = 0.25


@dataclass(frozen=True)
class Targets:
    """The real rows of each image come first."""

    boxes: Tensor  # (B, M, 4)
    classes: Tensor  # (B, M)
    real: Tensor  # (B, M), false for padding
    sure: Tensor  # (B, M), whether the box is good enough to learn from
    scores: Tensor  # (B, M), the class target of a row that is not sure

    @classmethod
    def compact(
        cls, boxes: Tensor, classes: Tensor, real: Tensor, sure: Tensor, scores: Tensor
    ) -> "Targets":
        """Move the real rows to the front, and cut off the padding that no image needs."""
        order = (~real).byte().argsort(dim=1, stable=True)[:, : max(int(real.sum(dim=1).max()), 1)]
        at = torch.arange(len(real), device=real.device)[:, None], order
        return cls(boxes[at], classes[at], real[at], (sure & real)[at], scores[at])

    @classmethod
    def from_views(cls, views: LabeledViews) -> "Targets":
        """Take upright boxes, clipped to the crop. Slivers at its edge are left out."""
        count = max(1, *map(len, views.instances))
        labels = views.images.new_zeros(len(views.instances), count, 7, dtype=torch.float)
        for rows, item in zip(labels, views.instances, strict=True):
            columns = item.gt_boxes.tensor, item.gt_kinds[:, None], item.gt_classes[:, None]
            rows[: len(item)] = torch.cat(columns, dim=1)
        angle_rad = labels[..., 4:5].deg2rad()
        along = labels[..., 2:4] * angle_rad.cos().abs()
        across = labels[..., 2:4].flip(-1) * angle_rad.sin().abs()
        # The corners of a horizontal box are empty, so a turned one is taken for an ellipse.
        sizes = torch.where(labels[..., 5:6] == Kind.HBOX, along.hypot(across), along + across)
        whole = torch.cat([labels[..., :2], sizes], dim=-1) / views.images.shape[-1]
        boxes = from_corners(*(corner.clamp(0, 1) for corner in corners(whole)))
        real = boxes[..., 2:].prod(dim=-1) > _MIN_VISIBLE * whole[..., 2:].prod(dim=-1)
        return cls.compact(boxes, labels[..., 6].long(), real, real, real.float())

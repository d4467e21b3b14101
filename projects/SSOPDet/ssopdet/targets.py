"""Labels and pseudo-labels, padded to the same count M for every image."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from d2ext.data.views import LabeledViews
from d2ext.modeling.view_change import StudentView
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
        """Take upright boxes, clipped to the crop."""
        count = max(1, *map(len, views.instances))
        labels = views.images.new_zeros(len(views.instances), count, 7, dtype=torch.float)
        for rows, item in zip(labels, views.instances, strict=True):
            columns = item.gt_boxes.tensor, item.gt_kinds[:, None], item.gt_classes[:, None]
            rows[: len(item)] = torch.cat(columns, dim=1)
        boxes = labels[..., :5] / labels.new_tensor([views.images.shape[-1]] * 4 + [1])
        boxes, real = _upright(boxes, labels[..., 5:6] == Kind.HBOX)
        return cls.compact(boxes, labels[..., 6].long(), real, real, real.float())

    def seen_in(self, view: StudentView) -> "Targets":
        """Return the targets of the crops that the student gets, as it sees them."""
        boxes, classes, real, sure, scores = (x[view.rows] for x in vars(self).values())
        images = torch.arange(len(real), device=real.device)[:, None].expand_as(real)
        turned = view.change.carry_boxes(F.pad(boxes, (0, 1)), images, 1)
        boxes, visible = _upright(turned, real[..., None])
        return self.compact(boxes, classes, real & visible, sure, scores)


def _upright(boxes: Tensor, was_upright: Tensor) -> tuple[Tensor, Tensor]:
    """Return the clipped envelopes of (..., 5) boxes, and whether more than a sliver is left."""
    angle_rad = boxes[..., 4:].deg2rad()
    along = boxes[..., 2:4] * angle_rad.cos().abs()
    across = boxes[..., 2:4].flip(-1) * angle_rad.sin().abs()
    # The corners of a horizontal box are empty, so a turned one is taken for an ellipse.
    sizes = torch.where(was_upright, along.hypot(across), along + across)
    whole = torch.cat([boxes[..., :2], sizes], dim=-1)
    clipped = from_corners(*(corner.clamp(0, 1) for corner in corners(whole)))
    return clipped, clipped[..., 2:].prod(dim=-1) > _MIN_VISIBLE * sizes.prod(dim=-1)

"""Pseudo-labels as rotated boxes, which the student learns in a moved view. Not in the paper."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from d2ext.geometry.boxes import boxes_to_polygons, long_side_first
from d2ext.geometry.nms import polygon_nms
from d2ext.modeling.detector import Candidates
from d2ext.modeling.view_change import StudentView, StudentViews
from d2ext.records import Kind
from pwood.assignment import assign
from pwood.cpf import Filter
from pwood.criterion import Criterion, Weights
from pwood.fcos import RotatedFCOS
from pwood.prediction import DensePrediction
from pwood.targets import Targets

_TERMS = ("classes", "centerness", "box", "axis")


@dataclass(frozen=True)
class PseudoBoxes:
    """`found` is all that passed the filter. The targets are those of the student's views."""

    found: Candidates
    view: StudentView
    sure: Targets
    doubtful: Targets
    statistics: dict[str, Tensor]

    def for_student(self, strong_views: Tensor) -> Tensor:
        return self.view(strong_views)

    def as_boxes(self, image_size: int) -> Candidates:
        return self.found


@dataclass(frozen=True)
class BoxDistillation:
    """Treats the teacher's boxes above the filter's threshold as labels.

    Dense pseudo-labels tie the student to the teacher's view. Boxes can be turned and zoomed, so
    that objects which the teacher finds at an easy size teach the hard sizes.

    Attributes:
        doubt: Boxes between this score and the threshold count as neither object nor background.
        overhang: So do boxes that reach out of the crop by more than this share of their length.
            The teacher only guesses at those, and a student would learn its guesses as truth.
        shape: The weight of the box's terms beside the class term.
    """

    views: StudentViews = field(default_factory=StudentViews)
    doubt: float = 0.05
    overhang: float = 0.1
    shape: float = 0.5

    def select(self, fcos: RotatedFCOS, teacher: DensePrediction, filter: Filter) -> PseudoBoxes:
        dense = teacher.logits.amax(dim=-1).sigmoid() * teacher.centerness.sigmoid()
        threshold = filter(dense.view(1, -1))[0].clamp(min=self.doubt)
        boxes, scores, classes = fcos.decode(teacher)
        size = teacher.grid.shapes[0][0] * teacher.grid.level_strides[0]
        view = self.views.draw(scores, boxes[..., :2] / size)

        usable = (scores > self.doubt) & boxes.isfinite().all(dim=-1)
        images, ranks = usable[view.rows].nonzero(as_tuple=True)
        at = view.rows[images], ranks
        polygons = boxes_to_polygons(boxes)
        kept = polygon_nms(polygons[at], scores[at], fcos.nms_threshold, images)
        kept = kept.sort().values
        images, at = images[kept], (at[0][kept], ranks[kept])
        moved = view.change.carry_boxes(long_side_first(boxes[at]), images, size)
        kinds, outlines = torch.full_like(images, Kind.RBOX), moved.new_zeros(len(moved), 0, 2)
        targets = Targets(images, moved, classes[at], kinds, outlines)
        outside = (polygons - size / 2).abs().amax(dim=(2, 3)) - size / 2
        passed = (scores > threshold) & (outside <= self.overhang * boxes[..., 2:4].amax(dim=2))
        sure = passed[at]
        statistics = {
            "pseudo/count": sure.sum() / len(view.rows),
            "pseudo/share": (dense > threshold).float().mean(),
            "pseudo/threshold": threshold,
        }
        found = Candidates(boxes, scores * passed, classes)
        return PseudoBoxes(found, view, targets[sure], targets[~sure], statistics)

    def losses(
        self, fcos: RotatedFCOS, student: DensePrediction, pseudo: PseudoBoxes
    ) -> dict[str, Tensor]:
        area = torch.ones_like(student.centerness, dtype=torch.bool)
        doubted = assign(pseudo.doubtful.boxes, pseudo.doubtful.images, student.grid, len(area))
        area[doubted.images, doubted.locations] = False
        criterion = Criterion(Weights(centerness=self.shape, box=self.shape, axis=self.shape))
        terms = criterion(
            student, pseudo.sure, fcos.head.angle_coder, fcos.agnostic, labeled_area=area
        )
        return {f"loss_unsup_{name}": terms[f"loss_{name}"] for name in _TERMS}

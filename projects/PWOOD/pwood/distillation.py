"""Dense pseudo-labels, and the unsupervised loss (Eq. 7)."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from d2ext.modeling.detector import Candidates
from d2ext.modeling.losses import quality_focal_loss
from pwood.cpf import Filter
from pwood.fcos import RotatedFCOS
from pwood.losses import wrap
from pwood.prediction import DensePrediction

_FINE_LEVELS = 2
_MOST_PER_FINE_LEVEL = 2000


@dataclass(frozen=True)
class DensePseudoLabels:
    teacher: DensePrediction
    weights: Tensor  # (G, N) scores of the selected locations, and else 0
    thresholds: Tensor  # (G,)

    @property
    def statistics(self) -> dict[str, Tensor]:
        selected = (self.weights > 0).float()
        return {
            "pseudo/count": selected.sum() / len(self.teacher.logits),
            "pseudo/share": selected.mean(),
            "pseudo/threshold": self.thresholds.mean(),
        }

    def for_student(self, strong_views: Tensor) -> Tensor:
        return strong_views

    def as_boxes(self, image_size: int) -> Candidates:
        teacher = self.teacher
        images, locations = (
            torch.arange(n).to(self.weights.device) for n in teacher.angle_rad.shape
        )
        boxes = teacher.boxes_at(images[:, None], locations)
        return Candidates(
            boxes, self.weights.view_as(teacher.angle_rad), teacher.logits.argmax(dim=2)
        )


@dataclass(frozen=True)
class Distillation:
    """Selects the teacher's confident locations, and pulls the student toward them.

    Attributes:
        pooled: Whether the whole batch forms one group, with one threshold and one normalizer.
            Otherwise each image does, as in the paper. A small crop has too few objects for that.
        min_peak: An image with no score above this holds no object. A mixture always finds two
            components, and would otherwise promote the noise of empty ground.
        box, centerness: Weights beside the class term.
        learn_angle: Whether the student's angle follows the teacher's.
    """

    pooled: bool = False
    min_peak: float = 0.05
    box: float = 10.0
    centerness: float = 10.0
    learn_angle: bool = False

    def select(
        self, fcos: RotatedFCOS, teacher: DensePrediction, filter: Filter
    ) -> DensePseudoLabels:
        counts = teacher.grid.counts
        scores = list(teacher.logits.amax(dim=-1).sigmoid().split(counts, dim=1))
        eligible = [torch.ones_like(level, dtype=torch.bool) for level in scores]
        for level, centerness in enumerate(teacher.centerness.split(counts, dim=1)[:_FINE_LEVELS]):
            scores[level] = scores[level] * centerness.sigmoid()
            if counts[level] > _MOST_PER_FINE_LEVEL:
                best = scores[level].topk(_MOST_PER_FINE_LEVEL, dim=1).values
                eligible[level] = scores[level] >= best[:, -1:]
        flat = torch.cat(scores, dim=1)
        allowed = torch.cat(eligible, dim=1) & (flat.amax(dim=1, keepdim=True) > self.min_peak)
        groups = flat.view(1, -1) if self.pooled else flat
        thresholds = filter(groups)
        selected = (groups > thresholds[:, None]) & allowed.view_as(groups)
        return DensePseudoLabels(teacher, groups * selected, thresholds)

    def losses(
        self, fcos: RotatedFCOS, student: DensePrediction, pseudo: DensePseudoLabels
    ) -> dict[str, Tensor]:
        """Follow the authors' code: unselected locations are background, at full weight."""
        teacher, weights = pseudo.teacher, pseudo.weights
        selected = (weights > 0).view_as(teacher.centerness)
        classes = quality_focal_loss(student.logits, teacher.logits.sigmoid() * selected[..., None])
        classes = classes.view(len(weights), -1).sum(dim=1) / weights.sum(dim=1).clamp(min=1)

        turn_rad = wrap(student.angle_rad - teacher.angle_rad)[..., None] * self.learn_angle
        errors = torch.cat([student.distances() - teacher.distances(), turn_rad], dim=-1)
        box = F.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="none").mean(dim=-1)
        centerness = F.binary_cross_entropy_with_logits(
            student.centerness, teacher.centerness.sigmoid(), reduction="none"
        )
        shares = weights / (weights > 0).sum(dim=1, keepdim=True).clamp(min=1) / len(weights)
        return {
            "loss_unsup_classes": classes.mean(),
            "loss_unsup_box": self.box * (box.flatten() @ shares.flatten()),
            "loss_unsup_centerness": self.centerness * (centerness.flatten() @ shares.flatten()),
        }

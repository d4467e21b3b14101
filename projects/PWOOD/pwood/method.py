"""PWOOD as a `SemiMethod`."""

from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from d2ext.data.views import LabeledViews
from d2ext.engine.protocols import Losses, Teacher
from d2ext.modeling.precision import full_precision
from d2ext.modeling.view_change import ViewChange
from d2ext.records import Kind
from pwood.cpf import Filter
from pwood.criterion import Criterion
from pwood.fcos import RotatedFCOS
from pwood.meta_arch import PWOOD
from pwood.prediction import DensePrediction
from pwood.symmetry import ViewPolicy, second_targets
from pwood.targets import Targets


class PseudoLabels(Protocol):
    @property
    def statistics(self) -> dict[str, Tensor]: ...

    def for_student(self, strong_views: Tensor) -> Tensor:
        """Return the images that these labels belong to."""
        ...


class Distiller(Protocol):
    """A way to learn from the teacher: `Distillation` is the paper's, or `BoxDistillation`."""

    def select(
        self, fcos: RotatedFCOS, teacher: DensePrediction, filter: Filter
    ) -> PseudoLabels: ...

    def losses(
        self, fcos: RotatedFCOS, student: DensePrediction, pseudo: Any
    ) -> dict[str, Tensor]: ...


class PWOODMethod(nn.Module):
    """Trains on two views of each weakly labeled crop, and on the teacher's predictions."""

    def __init__(
        self, *, criterion: Criterion, views: ViewPolicy, filter: Filter, distillation: Distiller
    ) -> None:
        super().__init__()
        self.criterion, self.views = criterion, views
        self.filter, self.distillation = filter, distillation

    def pseudo_label(self, teacher: Teacher[PWOOD], weak_views: Tensor) -> PseudoLabels:
        fcos, prediction = teacher.detector.proposal_generator, teacher.detector.dense(weak_views)
        with full_precision(weak_views.device):
            return self.distillation.select(fcos, prediction, self.filter)

    def losses(
        self,
        detector: PWOOD,
        labeled: LabeledViews,
        strong_views: Tensor | None,
        pseudo: PseudoLabels | None,
    ) -> Losses:
        device = labeled.images.device
        with full_precision(device):
            targets = _without_margin(Targets.from_instances(labeled.instances), labeled.margin)
            # Rotated boxes show their angle, and need no second view.
            change = None
            if (targets.kinds != Kind.RBOX).any():
                change = self.views.draw(len(labeled.images), device)
                size = labeled.images.shape[-1] - 2 * labeled.margin
                targets = targets + second_targets(targets, change, size)
            images = _views(labeled.images, labeled.margin, change)
        count = len(images)
        if strong_views is not None and pseudo is not None:
            images = torch.cat([images, pseudo.for_student(strong_views)])
        prediction = detector.dense(images)

        with full_precision(device):
            area = None
            if labeled.labeled_area is not None:
                masks = _views(labeled.labeled_area[:, None], labeled.margin, change)
                x, y = prediction.grid.centers.long().clamp(max=masks.shape[-1] - 1).T
                area = masks[:, 0, y, x] > 0.5
            fcos = detector.proposal_generator
            supervised = self.criterion(
                prediction[:count],
                targets,
                fcos.head.angle_coder,
                fcos.agnostic,
                change=change,
                labeled_area=area,
                progress=labeled.progress,
            )
            if pseudo is None:
                return Losses(supervised)
            unsupervised = self.distillation.losses(fcos, prediction[count:], pseudo)
            return Losses(supervised, unsupervised, pseudo.statistics)


def _views(images: Tensor, margin: int, change: ViewChange | None) -> Tensor:
    """Return the crops without their margin, followed by their second views."""
    size = images.shape[-1] - 2 * margin
    first = images[..., margin : margin + size, margin : margin + size].float()
    return first if change is None else torch.cat([first, change.warp(images, size)])


def _without_margin(targets: Targets, margin: int) -> Targets:
    boxes = targets.boxes - targets.boxes.new_tensor([margin, margin, 0, 0, 0])
    return replace(targets, boxes=boxes, outlines=targets.outlines - margin)

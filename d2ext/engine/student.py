"""The module that the optimizer trains and DDP wraps."""

from dataclasses import dataclass
from typing import Any

import torch
from detectron2.utils.events import get_event_storage
from torch import Tensor, nn

from d2ext.data.views import LabeledViews
from d2ext.engine.protocols import SemiMethod
from d2ext.modeling.detector import Detector
from d2ext.modeling.precision import fast_precision


@dataclass(frozen=True)
class StepInput:
    labeled: LabeledViews
    strong_views: Tensor | None = None
    pseudo: Any = None
    unsupervised_weight: float = 0.0


class Student(nn.Module):
    """A detector and its method, with one forward pass per step.

    Attributes:
        finite: Whether each loss of the last step was finite.
    """

    def __init__(self, detector: Detector, method: SemiMethod[Any], *, amp: bool) -> None:
        super().__init__()
        self.detector, self.method, self.amp = detector, method, amp
        self.finite: dict[str, Tensor] = {}

    def forward(self, step: StepInput) -> dict[str, Tensor]:
        with fast_precision(self.detector.device, self.amp):
            result = self.method.losses(self.detector, step.labeled, step.strong_views, step.pseudo)
        for name, value in result.statistics.items():
            get_event_storage().put_scalar(name, float(value))
        unsupervised = {k: v * step.unsupervised_weight for k, v in result.unsupervised.items()}
        losses = {**result.supervised, **unsupervised}
        # `SimpleTrainer` would end the run on one bad loss. `Solver` skips that step instead.
        self.finite = {name: loss.isfinite() for name, loss in losses.items()}
        return {name: torch.where(self.finite[name], loss, 0) for name, loss in losses.items()}

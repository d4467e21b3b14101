"""A rotated FCOS with the call contract of a Detectron2 proposal generator."""

import re
from collections.abc import Mapping, Sequence

import torch
from detectron2.structures import ImageList, Instances, RotatedBoxes
from torch import Tensor, nn

from d2ext.errors import InputError
from d2ext.modeling.detector import Candidates, select
from d2ext.modeling.precision import full_precision
from pwood.criterion import Criterion
from pwood.head import RotatedFCOSHead
from pwood.prediction import DensePrediction
from pwood.targets import Targets

# The round and square classes of DOTA, DIOR and NWPU VHR-10.
_USUALLY_AGNOSTIC = {
    "baseballdiamond", "baseballfield", "chimney", "golffield", "roundabout", "stadium",
    "storagetank", "windmill",
}  # fmt: skip


class RotatedFCOS(nn.Module):
    """Dense rotated detection on a feature pyramid.

    Args:
        classes: Class names.
        rotation_agnostic: Classes that have no orientation, and get upright boxes. None means
            storage tanks, roundabouts and the like, under their usual names.
        candidates: How many (location, class) pairs go into NMS.
        min_probability: Pairs below this class probability are dropped.
    """

    agnostic: Tensor  # (K,)

    def __init__(
        self,
        *,
        in_features: Sequence[str],
        head: RotatedFCOSHead,
        classes: Sequence[str],
        rotation_agnostic: Sequence[str] | None = None,
        candidates: int = 3000,
        min_probability: float = 0.05,
        nms_threshold: float = 0.1,
    ) -> None:
        super().__init__()
        self.in_features, self.head = tuple(in_features), head
        self.max_candidates, self.min_probability = candidates, min_probability
        self.nms_threshold = nms_threshold
        mask = torch.tensor(_agnostic_mask(classes, rotation_agnostic))
        self.register_buffer("agnostic", mask, persistent=False)

    def dense(self, features: Mapping[str, Tensor]) -> DensePrediction:
        return self.head([features[name] for name in self.in_features])

    def decode(self, prediction: DensePrediction) -> Candidates:
        """Return each image's best (location, class) pairs, scored by class and centerness."""
        probabilities = prediction.logits.sigmoid()
        scores = probabilities * prediction.centerness.sigmoid()[..., None]
        scores = (scores * (probabilities > self.min_probability)).flatten(1)
        scores, best = scores.topk(torch.sym_min(self.max_candidates, scores.shape[1]), dim=1)
        locations, classes = best // len(self.agnostic), best % len(self.agnostic)
        images = torch.arange(scores.shape[0], device=scores.device)[:, None]
        boxes = prediction.boxes_at(images, locations)
        degrees = torch.where(self.agnostic[classes], 0.0, boxes[..., 4])
        return Candidates(torch.cat([boxes[..., :4], degrees[..., None]], dim=-1), scores, classes)

    def forward(
        self,
        images: ImageList,
        features: Mapping[str, Tensor],
        gt_instances: Sequence[Instances] | None = None,
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        """Return proposals, and in training the losses of one view."""
        prediction = self.dense(features)
        losses = {}
        if self.training:
            assert gt_instances is not None, "Training needs gt_instances."
            with full_precision(prediction.logits.device):
                targets = Targets.from_instances(gt_instances)
                losses = Criterion()(prediction, targets, self.head.angle_coder, self.agnostic)
        proposals = []
        with torch.no_grad():
            found = zip(images.image_sizes, *self.decode(prediction), strict=True)
            for size, boxes, scores, classes in found:
                kept = select(boxes, scores, classes, self.nms_threshold)
                proposal = Instances(size, proposal_boxes=RotatedBoxes(boxes[kept]))
                proposal.objectness_logits = scores[kept].logit(eps=1e-6)
                proposal.pred_classes = classes[kept]
                proposals.append(proposal)
        return proposals, losses


def _agnostic_mask(classes: Sequence[str], chosen: Sequence[str] | None) -> list[bool]:
    if chosen is None:
        return [re.sub(r"[\W_]", "", name.casefold()) in _USUALLY_AGNOSTIC for name in classes]
    if isinstance(chosen, str) or set(chosen) - set(classes):
        raise InputError(
            f"rotation_agnostic={chosen}: needs a list of the data's classes, which are "
            f"[{', '.join(classes)}]."
        )
    return [name in chosen for name in classes]

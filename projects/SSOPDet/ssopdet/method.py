"""SS-OPDet as a `SemiMethod`. Burn-in is the paper's first stage, and the rest its second."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from d2ext.data.views import LabeledViews
from d2ext.engine.protocols import Losses, Teacher
from d2ext.modeling.detector import Candidates
from d2ext.modeling.precision import full_precision
from d2ext.modeling.view_change import StudentView, StudentViews
from ssopdet.alignment import Alignment
from ssopdet.criterion import SetCriterion
from ssopdet.dcpl import DCPL, Tier
from ssopdet.denoising import Denoising
from ssopdet.meta_arch import SSOPDet
from ssopdet.mining import Miner
from ssopdet.structures import Memory, Output
from ssopdet.targets import Targets


@dataclass(frozen=True)
class Anchor:
    """What alignment needs of the frozen model."""

    frozen: SSOPDet
    weak_views: Tensor
    embeddings: Tensor  # (B, Q, C) on the weak views
    selection: Tensor | None  # its two-stage queries, which every pass then uses, to line up


@dataclass(frozen=True)
class PseudoLabels:
    """`targets` and `tiers` are those of all the teacher's crops, as it saw them."""

    targets: Targets | None = None
    tiers: Tensor | None = None  # (B, Q)
    anchor: Anchor | None = None
    view: StudentView | None = None
    unknown: int = -1  # that class's index

    def as_boxes(self, image_size: int) -> Candidates | None:
        """Leave out the medium tier, which only repeats the teacher's doubt."""
        if (targets := self.targets) is None:
            return None
        boxes = F.pad(targets.boxes * image_size, (0, 1))
        firm = targets.sure | (targets.real & (targets.classes == self.unknown))
        return Candidates(boxes, targets.scores * firm, targets.classes)


class SSOPDetMethod(nn.Module):
    """Each optional part is one row of the paper's ablation, or a means to learn sooner."""

    def __init__(
        self,
        *,
        criterion: SetCriterion,
        miner: Miner | None,
        denoising: Denoising | None,
        dcpl: DCPL | None,
        alignment: Alignment | None,
        student_views: StudentViews | None = None,
    ) -> None:
        super().__init__()
        self.criterion, self.miner, self.denoising = criterion, miner, denoising
        self.dcpl, self.alignment, self.student_views = dcpl, alignment, student_views

    def pseudo_label(self, teacher: Teacher[SSOPDet], weak_views: Tensor) -> PseudoLabels:
        pseudo = PseudoLabels()
        if self.dcpl is not None:
            scores, boxes = teacher.detector.detect(weak_views)
            with full_precision(weak_views.device):
                targets, tiers = self.dcpl(scores, boxes, self.criterion.unknown_target)
                view = None
                if self.student_views is not None:
                    view = self.student_views.draw(scores[..., :-1].amax(dim=2), boxes[..., :2])
            pseudo = PseudoLabels(targets, tiers, view=view, unknown=scores.shape[2] - 1)
        if self.alignment is not None:
            assert teacher.frozen is not None, "Alignment needs teacher.keep_frozen=True."
            weak_views = pseudo.view(weak_views) if pseudo.view else weak_views
            output = teacher.frozen.decode(teacher.frozen.encode(weak_views))
            selection = output.proposals.selection if output.proposals else None
            anchor = Anchor(teacher.frozen, weak_views, output.prediction.embeddings[-1], selection)
            pseudo = replace(pseudo, anchor=anchor)
        return pseudo

    def losses(
        self,
        detector: SSOPDet,
        labeled: LabeledViews,
        strong_views: Tensor | None,
        pseudo: PseudoLabels | None,
    ) -> Losses:
        assert not labeled.margin, "SS-OPDet has no second view, and needs dataloader.margin=0."
        if pseudo is None or strong_views is None or not (pseudo.targets or pseudo.anchor):
            return Losses(self._supervised(detector, detector.encode(labeled.images), labeled))
        anchor, targets, count = pseudo.anchor, pseudo.targets, len(labeled.images)
        if pseudo.view is not None and targets is not None:
            with full_precision(detector.device):
                strong_views, targets = pseudo.view(strong_views), targets.seen_in(pseudo.view)
        images = [labeled.images, strong_views] + ([anchor.weak_views] if anchor else [])
        memory = detector.encode(torch.cat(images))
        supervised = self._supervised(detector, memory[:count], labeled)
        end = count + len(strong_views)
        strong = detector.decode(memory[count:end], selection=anchor.selection if anchor else None)

        unsupervised, statistics = {}, {}
        if targets is not None and pseudo.tiers is not None:
            with full_precision(detector.device):
                terms = self.criterion(strong, targets)
            unsupervised = {f"loss_unsup_{name}": value for name, value in terms.items()}
            statistics = _count_tiers(pseudo.tiers)
        if anchor is not None:
            weak = detector.decode(memory[end:], selection=anchor.selection)
            unsupervised["loss_alignment"] = self._align(weak, strong, strong_views, anchor)
        return Losses(supervised, unsupervised, statistics)

    def _supervised(
        self, detector: SSOPDet, memory: Memory, labeled: LabeledViews
    ) -> dict[str, Tensor]:
        targets = Targets.from_views(labeled)
        noisy = self.denoising(targets) if self.denoising else None
        output = detector.decode(memory, noisy=noisy)
        miner = self.miner if self.miner and labeled.progress >= self.miner.start else None
        with full_precision(detector.device):
            terms = self.criterion(
                output,
                targets,
                mining=(miner, memory) if miner else None,
                objectness=miner is not None,
                noisy=noisy,
                labeled_area=labeled.labeled_area,
            )
        return {f"loss_{name}": value for name, value in terms.items()}

    def _align(self, weak: Output, strong: Output, strong_views: Tensor, anchor: Anchor) -> Tensor:
        assert self.alignment is not None
        with torch.no_grad():
            frozen = anchor.frozen.decode(
                anchor.frozen.encode(strong_views), selection=anchor.selection
            )
        with full_precision(strong_views.device):
            return self.alignment(
                weak.prediction.embeddings,
                strong.prediction.embeddings,
                anchor.embeddings,
                frozen.prediction.embeddings[-1],
            )


def _count_tiers(tiers: Tensor) -> dict[str, Tensor]:
    kept = (tiers != Tier.LOW).float()
    per_tier = {f"pseudo/{t.name.lower()}": (tiers == t).sum() / len(tiers) for t in Tier if t}
    return {"pseudo/count": kept.sum() / len(tiers), "pseudo/share": kept.mean(), **per_tier}

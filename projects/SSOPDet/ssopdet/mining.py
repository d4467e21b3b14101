"""Unknown mining: the unmatched queries that look most like objects are taught as unknown."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ssopdet.boxes import corners, iou_and_giou
from ssopdet.structures import Memory, SetPrediction, split_levels
from ssopdet.targets import Targets
from ssopdet.wmff import SCALES


def box_means(maps: Tensor, boxes: Tensor) -> Tensor:
    """Average (..., H, W) maps over (..., 4) boxes, clipped to the image.

    A box covers whole rows and columns in part, so its mean is two small products. Nothing is
    upsampled.
    """
    low, high = corners(boxes)
    shares = []
    for axis, cells in enumerate((maps.shape[-1], maps.shape[-2])):
        edges = torch.linspace(0, 1, cells + 1, device=maps.device)
        covered = edges.clamp(low[..., axis, None], high[..., axis, None]).diff(dim=-1)
        shares.append(covered / covered.sum(dim=-1, keepdim=True).clamp(min=1e-9))
    return (shares[1][..., None, :] @ maps @ shares[0][..., None])[..., 0, 0]


@dataclass(frozen=True)
class QueryGuided:
    """Scores a query by its similarity to the memory inside its box, summed over `levels`.

    SS-OPDet pools the three finest levels, and SS-OWFormer's code only level 1.
    """

    levels: tuple[int, ...] = tuple(range(SCALES))

    def __call__(self, embeddings: Tensor, boxes: Tensor, memory: Memory) -> Tensor:
        tokens = split_levels(memory.tokens, memory.shapes)
        total = torch.zeros_like(boxes[..., 0])
        for level in self.levels:
            similarity = embeddings @ tokens[level].float().mT
            total += box_means(similarity.unflatten(-1, memory.shapes[level]), boxes)
        return total


@dataclass(frozen=True)
class AttentionDriven:
    """OW-DETR's score: the backbone's mean activation inside the box."""

    def __call__(self, embeddings: Tensor, boxes: Tensor, memory: Memory) -> Tensor:
        return box_means(memory.activation.float()[:, None], boxes)


@dataclass(frozen=True)
class Miner:
    """Picks the queries to teach as unknown, in labeled images.

    Attributes:
        score: Maps (B, Q, C) embeddings, (B, Q, 4) boxes and the memory to (B, Q) scores.
        count: Queries per image and decoder layer.
        start: The share of the run before which boxes are too poor to mine.
        max_iou: A query that overlaps a known object more is its duplicate, not an unknown.
    """

    score: Callable[[Tensor, Tensor, Memory], Tensor]
    count: int = 5
    start: float = 0.09
    max_iou: float = 0.3

    @torch.no_grad()
    def __call__(
        self, prediction: SetPrediction, memory: Memory, targets: Targets, free: Tensor
    ) -> Tensor:
        """Return which of the (N, B, Q) `free` queries are mined."""
        layers = zip(prediction.embeddings, prediction.boxes, strict=True)
        scores = torch.stack(
            [self.score(embeddings, boxes, memory) for embeddings, boxes in layers]
        )
        iou = iou_and_giou(prediction.boxes[..., None, :], targets.boxes[:, None])[0]
        free = free & ((iou * targets.real[:, None]).amax(dim=-1) <= self.max_iou)
        best = scores.masked_fill(~free, -torch.inf).topk(min(self.count, free.shape[-1])).indices
        return torch.zeros_like(free).scatter(-1, best, True) & free

"""Upright boxes as (cx, cy, w, h), in fractions of the image. Functions broadcast."""

import math

import torch
from torch import Tensor

_EPS = 1e-9


def corners(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (..., 2) top left and bottom right corners."""
    return boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2


def from_corners(low: Tensor, high: Tensor) -> Tensor:
    return torch.cat([(low + high) / 2, high - low], dim=-1)


def iou_and_giou(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    (low_a, high_a), (low_b, high_b) = corners(first), corners(second)
    shared = _area((torch.minimum(high_a, high_b) - torch.maximum(low_a, low_b)).clamp(min=0))
    hull = _area(torch.maximum(high_a, high_b) - torch.minimum(low_a, low_b)) + _EPS
    union = _area(first[..., 2:]) + _area(second[..., 2:]) - shared + _EPS
    iou = shared / union
    return iou, iou - 1 + union / hull


def voted(boxes: Tensor, scores: Tensor, classes: Tensor, min_iou: float) -> Tensor:
    """Average each of (B, Q, 4) boxes with those of its class that overlap it by over `min_iou`."""
    near = iou_and_giou(boxes[:, :, None], boxes[:, None])[0] > min_iou
    near = near & (classes[:, :, None] == classes[:, None])
    near = near | torch.eye(boxes.shape[1], device=boxes.device).bool()
    weights = near * (scores.square() + _EPS)[:, None]
    return weights @ boxes / weights.sum(dim=2, keepdim=True)


def refine(references: Tensor, deltas: Tensor) -> Tensor:
    """Apply a box head's (..., 4) output to (..., 2) reference points or (..., 4) boxes.

    A point is moved in logit space, as in Deformable DETR. A box is moved in units of its own
    size, so that one correction serves small and large objects anywhere in the image.
    """
    if references.shape[-1] == 2:
        centers = deltas[..., :2] + references.logit(eps=1e-5)
        return torch.cat([centers, deltas[..., 2:] - 2], dim=-1).sigmoid()
    centers = references[..., :2] + deltas[..., :2] * references[..., 2:] / 4
    sizes = references[..., 2:] * (deltas[..., 2:] / 2).clamp(-4, 4).exp()
    return torch.cat([centers, sizes], dim=-1)


def sine_embedding(coordinates: Tensor, channels: int) -> Tensor:
    """Encode (..., n) coordinates from 0 to 1 as (..., channels) sines and cosines."""
    count = channels // (2 * coordinates.shape[-1])
    frequencies = 2 * math.pi / 10_000 ** (torch.arange(count, device=coordinates.device) / count)
    phases = coordinates[..., None] * frequencies
    return torch.cat([phases.sin(), phases.cos()], dim=-1).flatten(-2)


def _area(sides: Tensor) -> Tensor:
    return sides[..., 0] * sides[..., 1]

"""The losses that give a point a size: its neighbors bound it from above, its basin from below."""

import math

import torch
from torch import Tensor

from d2ext.geometry.iou import nearby_pairs, to_host
from d2ext.modeling.view_change import ViewChange
from d2ext.records import Kind
from pwood import losses
from pwood.assignment import half_extents
from pwood.matches import Matches, Terms, mean_per_object

_OVERLAP_REACH = 2.5  # longer sides; beyond it, the Bhattacharyya coefficient is below 5e-6
_IMAGE_SPACING = 1e6


def point_terms(matches: Matches, change: ViewChange | None, watershed_kept: float) -> Terms:
    """Return the center, overlap (Eq. 2), watershed (Eq. 3) and consistency terms."""
    terms = dict.fromkeys(("center", "overlap", "watershed", "consistency"), matches.nothing())
    at_points = matches.kinds == Kind.POINT
    if not at_points.any():
        return terms
    objects, predicted = matches.positives.objects[at_points], matches.predicted[at_points]
    points = (matches.targets.kinds == Kind.POINT) & matches.visible
    terms["center"] = (predicted[:, :2] - matches.boxes[objects, :2]).abs().sum(), at_points.sum()
    terms["overlap"] = _overlap(matches, points), points.sum()
    if matches.targets.outlines.shape[1]:
        terms["watershed"] = _watershed(matches, objects, predicted, points, watershed_kept)
    if change is not None:
        terms["consistency"] = _consistency(matches, change)
    return terms


def _overlap(matches: Matches, points: Tensor) -> Tensor:
    """Sum each point's overlap with the other objects of its image, whatever their kind."""
    # Only sizes learn here: an angle could shrink the overlap by turning away from its object.
    boxes = torch.cat([matches.pooled[:, :4], matches.pooled[:, 4:].detach()], dim=1)
    boxes = torch.where(points[:, None], boxes, boxes.detach())[matches.visible]
    own = points[matches.visible]
    centers = boxes[:, :2].detach().double()
    centers[:, 0] += matches.targets.images[matches.visible] * _IMAGE_SPACING
    reach = (boxes[:, 2:4].detach().amax(dim=1, keepdim=True) * _OVERLAP_REACH).clamp(max=1e4)
    envelopes = to_host(torch.cat([centers - reach, centers + reach], dim=1))
    first, second = nearby_pairs(envelopes, envelopes)
    first, second = first[first < second], second[first < second]
    overlap = losses.overlap_loss(boxes[first], boxes[second])
    return overlap @ (own[first].float() + own[second].float())


def _watershed(
    matches: Matches, objects: Tensor, predicted: Tensor, points: Tensor, kept: float
) -> tuple[Tensor, Tensor]:
    offsets = matches.targets.outlines[objects] - matches.boxes[objects, None, :2]
    basins = half_extents(offsets, predicted[:, 4].detach().deg2rad()).clamp(min=1)
    each = losses.gaussian_size_loss(predicted[:, 2:4] / 2, basins)
    per_point = mean_per_object(each[:, None], objects, len(points))[points, 0]
    # The worst fits are mostly basins that leaked.
    best = per_point.topk(math.ceil(kept * len(per_point)), largest=False).values
    return best.sum(), best.new_tensor(len(best))


def _consistency(matches: Matches, change: ViewChange) -> tuple[Tensor, Tensor]:
    first, second = matches.pooled.tensor_split(2)
    images = matches.targets.images[: len(first)]
    pairs = matches.in_both_views() * (matches.targets.kinds[: len(first)] == Kind.POINT)
    delta_rad = second[:, 4].deg2rad() - change.carry_angles(first[:, 4].deg2rad(), images)
    delta_rad = delta_rad.detach() * matches.oriented[: len(first)]
    carried = first[:, 2:4] / 2 * change.zoom[images, None]
    return losses.gaussian_size_loss(second[:, 2:4] / 2, carried, delta_rad) @ pairs, pairs.sum()

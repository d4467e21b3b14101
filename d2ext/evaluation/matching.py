"""Matching detections to labels as PASCAL VOC and DOTA do, for all images at once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import numpy as np
import shapely
from numpy.typing import NDArray

from d2ext.formats.shapes import rows_by_name
from d2ext.geometry.boxes import Floats, polygons_to_envelopes, upright
from d2ext.geometry.iou import Indices, nearby_pairs, paired_iou
from d2ext.records import Detections, Kind, Objects, Scene

Mask = NDArray[np.bool_]
Shapes = TypeVar("Shapes", Objects, Detections)

_PAIRS_AT_ONCE = 16_384  # copies of the corners of all pairs would take most of the memory


@dataclass(frozen=True)
class Overlaps:
    """All detections, best first, all labels, and the P pairs of them that touch in one image."""

    scenes: Sequence[Scene]
    found: Detections
    found_scenes: Indices
    truth: Objects
    truth_scenes: Indices
    detections: Indices  # (P,)
    objects: Indices  # (P,)
    iou: Floats  # (P,)

    @classmethod
    def measure(
        cls, scenes: Sequence[Scene], results: Mapping[str, Detections], *, envelopes: bool
    ) -> "Overlaps":
        """Compute exact polygon IoU, or with `envelopes` that of upright envelopes.

        A point counts as overlapping the detections that contain it, most of all the one that is
        centered on it. What is centered outside a scene's labeled area is left out.
        """
        parts = [_on_labeled_ground(s, results.get(s.name, Detections())) for s in scenes]
        labels = [_on_labeled_ground(s, s.objects or Objects()) for s in scenes]
        found, truth = Detections.concatenate(parts), Objects.concatenate(labels)
        found_scenes, truth_scenes = (
            np.repeat(np.arange(len(scenes)), [len(x) for x in each]) for each in (parts, labels)
        )
        order = np.argsort(-found.scores, kind="stable")
        found, found_scenes = found[order], found_scenes[order]
        if envelopes:
            found = replace(found, polygons=upright(found.polygons))
            truth = replace(truth, polygons=upright(truth.polygons))

        # Laying the images side by side lets one search serve them all.
        boxes = [polygons_to_envelopes(each.polygons) for each in (found, truth)]
        step = np.array([1, 0, 1, 0]) * (2 * max(np.abs(b).max(initial=0) for b in boxes) + 1)
        rows, columns = nearby_pairs(
            boxes[0] + found_scenes[:, None] * step, boxes[1] + truth_scenes[:, None] * step
        )
        blocks = np.array_split(np.stack([rows, columns]), len(rows) // _PAIRS_AT_ONCE + 1, axis=1)
        iou = np.concatenate([paired_iou(found.polygons[a], truth.polygons[b]) for a, b in blocks])
        point = truth.kinds[columns] == Kind.POINT
        iou[point] = _closeness(found.polygons[rows[point]], truth.polygons[columns[point], 0])
        return cls(scenes, found, found_scenes, truth, truth_scenes, rows, columns, iou)

    def rows_of(self, *classes: str) -> tuple[Indices, Indices]:
        """Return in order the detections and the labels of some classes."""
        found, truth = (
            np.sort(np.concatenate([np.zeros(0, int), *(rows[n] for n in {*classes} if n in rows)]))
            for rows in self._by_class
        )
        return found, truth

    @cached_property
    def _by_class(self) -> list[dict[str, Indices]]:
        return [rows_by_name(each.names.tolist()) for each in (self.found, self.truth)]

    def best(self, allowed: Mask, threshold: float) -> Indices:
        """Return each detection's best object among the (P,) allowed pairs, or -1 if too poor."""
        pairs = np.flatnonzero(allowed & (self.iou > threshold))
        pairs = pairs[np.lexsort((self.objects[pairs], -self.iou[pairs], self.detections[pairs]))]
        detections, first = np.unique(self.detections[pairs], return_index=True)
        result = np.full(len(self.found), -1)
        result[detections] = self.objects[pairs[first]]
        return result

    def match(self, threshold: float, *, count_difficult: bool = False) -> "Outcome":
        """Give each object to its best-scoring detection. A detection has no second choice."""
        allowed = self.iou > threshold  # first, since names are slow to compare
        pairs = self.detections[allowed], self.objects[allowed]
        allowed[allowed] = self.found.names[pairs[0]] == self.truth.names[pairs[1]]
        objects = self.best(allowed, threshold)
        counted = ~self.truth.difficult | count_difficult
        hit = np.zeros(len(objects), bool)
        hit[np.unique(objects, return_index=True)[1]] = True
        ignored = np.append(~counted, False)[objects]
        return Outcome(objects, hit & (objects >= 0) & ~ignored, ignored, counted)


@dataclass(frozen=True)
class Outcome:
    objects: Indices  # (N,) the object that each detection is on, or -1
    correct: Mask  # (N,)
    ignored: Mask  # (N,) on a difficult object, so neither right nor wrong
    counted: Mask  # (M,) the objects that must be found


def _on_labeled_ground(scene: Scene, found: Shapes) -> Shapes:
    if scene.labeled_area is None:
        return found
    return found[shapely.intersects_xy(scene.labeled_area, *found.polygons.mean(axis=1).T)]


def _closeness(polygons: Floats, points: Floats) -> Floats:
    inside = shapely.intersects_xy(shapely.polygons(polygons), *points.T)
    return inside * (0.75 + 0.25 / (1 + np.linalg.norm(polygons.mean(axis=1) - points, axis=1)))

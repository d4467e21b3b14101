"""Joining the detections of overlapping tiles, so that each object counts once."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from d2ext.geometry.boxes import (
    boxes_to_polygons,
    polygons_to_boxes,
    polygons_to_envelopes,
    signed_areas,
    upright,
)
from d2ext.geometry.iou import Indices, intersection_areas
from d2ext.geometry.nms import suppress
from d2ext.raster.windows import Window
from d2ext.records import Detections

_EDGE = 3.0  # pixels from a tile's edge within which a box may have been cut off
_COVERED = 0.5  # a cut box is part of another if this much of it lies inside


def merge_tiles(
    tiles: Sequence[tuple[Window, Detections]],
    size: tuple[int, int],
    *,
    overlap: int,
    nms_threshold: float,
    across_classes: bool = False,
    rotated: bool = True,
) -> Detections:
    """Shift detections into the image's pixels, and settle the seams.

    A box cut off by a tile's edge is dropped if it is shorter than the overlap, since the next
    tile sees that object whole. The cut pieces of a longer object are joined.

    Args:
        tiles: Each window with its detections, in its own pixels and already through NMS.
        size: The image's width and height.
        across_classes: Whether objects of different classes suppress each other.
        rotated: Whether a joined box may have an angle.
    """
    found = Detections.concatenate([d.moved(shift=window[:2]) for window, d in tiles])
    if len(tiles) < 2:
        return found
    tile = np.repeat(np.arange(len(tiles)), [len(d) for _, d in tiles])
    windows = np.array([window for window, _ in tiles], float)[tile]
    start, end = windows[:, :2], windows[:, :2] + windows[:, 2:]
    envelopes = polygons_to_envelopes(found.polygons)
    low, high = envelopes[:, :2], envelopes[:, 2:]
    cut_low, cut_high = (start > 0) & (low < start + _EDGE), (end < size) & (high > end - _EDGE)
    seen_whole = cut_low & (high < start + overlap - _EDGE)
    seen_whole |= cut_high & (low > end - overlap + _EDGE)
    kept = ~seen_whole.any(axis=1)
    found, tile, envelopes = found[kept], tile[kept], envelopes[kept]
    cut = (cut_low | cut_high).any(axis=1)[kept]
    shared_start, shared_end = start[kept], end[kept]
    areas = np.abs(signed_areas(found.polygons))
    pieces: list[Indices] = [np.zeros((0, 2), np.intp)]

    def same_object(better: Indices, worse: Indices) -> NDArray[np.bool_]:
        result = tile[better] != tile[worse]
        result &= across_classes | (found.names[better] == found.names[worse])
        a, b = better[result], worse[result]
        shared = intersection_areas(found.polygons[a], found.polygons[b])
        same = shared > nms_threshold * (areas[a] + areas[b] - shared)
        # Pieces can only agree where both tiles look, so that is the area to compare with.
        strip = (
            np.maximum(shared_start[a], shared_start[b]),
            np.minimum(shared_end[a], shared_end[b]),
        )
        strip_corners = upright(np.stack(strip, axis=1))
        in_strip = [intersection_areas(found.polygons[rows], strip_corners) for rows in (a, b)]
        piece = cut[b] & (shared > _COVERED * np.maximum(*in_strip))
        same |= piece | (cut[b] & (shared > _COVERED * areas[b]))
        pieces.append(np.column_stack([a, b])[piece & cut[a]])
        result[result] = same
        return result

    # A box that was seen whole beats a cut one, unless the model is far less sure of it.
    order = np.argsort(-found.scores * np.where(cut, 0.5, 1), kind="stable")
    winners = suppress(envelopes, order, same_object)
    polygons = found.polygons.copy()
    for winner, loser in np.concatenate(pieces)[::-1]:
        if found.scores[loser] > found.scores[winner] / 2:
            corners = np.concatenate([polygons[winner], polygons[loser]])[None]
            joined = boxes_to_polygons(polygons_to_boxes(corners)) if rotated else upright(corners)
            polygons[winner] = joined[0]
    return replace(found, polygons=polygons)[winners]

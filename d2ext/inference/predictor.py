"""Detection in images of any size, by overlapping tiles. It needs no PyTorch itself."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from d2ext.geometry.boxes import boxes_to_polygons
from d2ext.geometry.nms import polygon_nms
from d2ext.inference.card import ModelCard
from d2ext.raster.info import describe
from d2ext.raster.merge import merge_tiles
from d2ext.raster.reader import Pixels, Raster, open_raster
from d2ext.raster.windows import Window, plan_windows
from d2ext.records import Detections

RawCandidates = tuple[NDArray[Any], NDArray[Any], NDArray[Any]]
"""(B, N, 5) boxes, (B, N) scores and (B, N) classes, as `Detector.candidates` gives them."""
Network = Callable[[NDArray[np.uint8]], RawCandidates]
"""Takes (B, H, W, 3) RGB tiles whose sides are multiples of 32."""

LOWEST_SCORE = 0.01
"""The score cut for computing AP."""

_STRIDE = 32
_PIXELS_PER_BATCH = 1024 * 1024


class Predictor:
    """A network, and the card that says how to apply it."""

    def __init__(self, network: Network, card: ModelCard) -> None:
        self.network, self.card = network, card

    def predict(self, image: Path, *, min_score: float | None = None) -> Detections:
        """Return an image's detections, best first, in its own pixels.

        Args:
            min_score: By default, the threshold that was best in validation.
        """
        card, tiling = self.card, self.card.tiling
        min_score = card.score_threshold if min_score is None else min_score
        scale = tiling.scale_for(describe(image).resolution)
        with open_raster(image, scale) as raster:
            tiles = [
                (window, self._detections(pixels, *raw, min_score))
                for batch in self._batches(raster)
                for (window, pixels), *raw in zip(
                    batch, *self.network(np.stack([p for _, p in batch])), strict=True
                )
            ]
        merged = merge_tiles(
            tiles,
            (raster.width, raster.height),
            overlap=tiling.overlap,
            nms_threshold=card.nms_threshold,
            across_classes=card.open_set,
            rotated=card.rotated,
        )
        return merged[np.argsort(-merged.scores, kind="stable")].moved(scale=1 / scale)

    def _batches(self, raster: Raster) -> Iterator[list[tuple[Window, Pixels]]]:
        tiling = self.card.tiling
        batch: list[tuple[Window, Pixels]] = []
        for window in plan_windows(raster.width, raster.height, tiling.size, tiling.overlap):
            multiple = tiling.size if tiling.fixed else _STRIDE
            width, height = (-(-side // multiple) * multiple for side in window[2:])
            pixels = raster.read(Window(window.x, window.y, width, height))
            if pixels.any():
                batch.append((window, pixels))
            if (len(batch) + 1) * width * height > _PIXELS_PER_BATCH and batch:
                yield batch
                batch = []
        if batch:
            yield batch

    def _detections(
        self,
        pixels: Pixels,
        boxes: NDArray[Any],
        scores: NDArray[Any],
        classes: NDArray[Any],
        min_score: float,
    ) -> Detections:
        kept = (scores >= min_score) & (scores > 0) & np.isfinite(boxes).all(axis=1)
        kept[kept] = _on_ground(pixels, boxes[kept, :2])
        polygons = boxes_to_polygons(boxes[kept].astype(np.float64))
        scores, classes = scores[kept].astype(np.float64), classes[kept]
        groups = None if self.card.open_set else classes
        best = polygon_nms(polygons, scores, self.card.nms_threshold, groups)
        return Detections(polygons, np.array(self.card.labels)[classes], scores)[best]


def _on_ground(pixels: Pixels, centers: NDArray[Any]) -> NDArray[np.bool_]:
    """Tell which centers have image data near them. Padding and a mosaic's collar are black."""
    around = centers[:, None] + 4 * np.mgrid[-1:2, -1:2].reshape(2, 9).T
    x, y = np.clip(around, 0, np.array(pixels.shape[1::-1]) - 1).astype(int).T
    return np.asarray(pixels[y, x].any(axis=(0, 2)))

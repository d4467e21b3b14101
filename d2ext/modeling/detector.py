"""What both meta-architectures have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from detectron2.modeling.postprocessing import detector_postprocess
from detectron2.structures import Boxes, ImageList, Instances, RotatedBoxes
from torch import Tensor, nn

from d2ext.geometry.boxes import boxes_to_polygons, polygons_to_envelopes
from d2ext.geometry.nms import polygon_nms
from d2ext.raster.windows import SIZE_DIVISIBILITY
from d2ext.records import LOWEST_SCORE


class Candidates(NamedTuple):
    """A fixed number of detections per image, before suppression. Absent ones score 0."""

    boxes: Tensor  # (B, N, 5) in pixels
    scores: Tensor  # (B, N)
    classes: Tensor  # (B, N); an open-set detector gives K for unknown


class Detector(nn.Module, ABC):
    """A meta-architecture with Detectron2's inference contract.

    Training goes through a `SemiMethod`, so `forward` only predicts.

    Attributes:
        rotated: Whether boxes have an angle.
        open_set: Whether there is an unknown class. It competes with the known ones in NMS, so
            that an object gets one label.
        class_layers: Parts of the names of the weights that depend on the classes.
        nms_threshold: IoU above which the worse of two detections is dropped.
    """

    rotated: bool
    open_set: bool
    class_layers: tuple[str, ...]
    nms_threshold: float

    @abstractmethod
    def candidates(self, images: Tensor) -> Candidates:
        """Detect in (B, 3, H, W) RGB images from 0 to 255, with H and W multiples of 32.

        Shapes depend on the input's shape alone, so that this can be exported to ONNX.
        """

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def forward(self, batched_inputs: Sequence[dict[str, Any]]) -> list[dict[str, Instances]]:
        """Map Detectron2's inputs, with an RGB "image" each, to `[{"instances": Instances}]`."""
        tensors = [item["image"].to(self.device) for item in batched_inputs]
        images = ImageList.from_tensors(tensors, SIZE_DIVISIBILITY)
        found = zip(
            batched_inputs, images.image_sizes, *self.candidates(images.tensor), strict=True
        )
        results = []
        for item, size, boxes, scores, classes in found:
            kept = select(boxes, scores, None if self.open_set else classes, self.nms_threshold)
            boxes = boxes[kept]
            instances = Instances(size, scores=scores[kept], pred_classes=classes[kept])
            if self.rotated:
                instances.pred_boxes = RotatedBoxes(boxes)
            else:
                instances.pred_boxes = Boxes(polygons_to_envelopes(boxes_to_polygons(boxes)))
            height, width = item.get("height", size[0]), item.get("width", size[1])
            results.append({"instances": detector_postprocess(instances, height, width)})
        return results


def select(boxes: Tensor, scores: Tensor, groups: Tensor | None, nms_threshold: float) -> Tensor:
    """Return the indices of one image's candidates that pass the lowest score and NMS."""
    (rows,) = (scores >= LOWEST_SCORE).nonzero(as_tuple=True)
    polygons = boxes_to_polygons(boxes[rows].detach())
    groups = None if groups is None else groups[rows]
    return rows[polygon_nms(polygons, scores[rows], nms_threshold, groups)]

"""The protocols as Detectron2 `DatasetEvaluator`s."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from detectron2.evaluation import DatasetEvaluator
from detectron2.structures import Instances
from detectron2.utils import comm

from d2ext.evaluation.dota import DotaScorer
from d2ext.evaluation.open_set import OpenSetScorer
from d2ext.evaluation.scores import Scorer, Scores
from d2ext.geometry.boxes import boxes_to_polygons, envelopes_to_polygons
from d2ext.records import UNKNOWN, Detections, Scene


class SceneEvaluator(DatasetEvaluator):
    """Collects detections from all processes, and scores them on labeled scenes.

    An input's "image_id" is its scene's name. An output has a model's "instances", or the
    "detections" of a tiled predictor.
    """

    def __init__(self, *, scenes: Sequence[Scene], classes: Sequence[str], scorer: Scorer) -> None:
        self.scenes, self.classes, self.scorer = scenes, tuple(classes), scorer
        self._results: dict[str, Detections] = {}

    def reset(self) -> None:
        self._results = {}

    def process(self, inputs: Sequence[dict[str, Any]], outputs: Sequence[dict[str, Any]]) -> None:
        for item, output in zip(inputs, outputs, strict=True):
            found = (
                output["detections"]
                if "detections" in output
                else self._convert(output["instances"])
            )
            self._results[str(item["image_id"])] = found

    def scores(self) -> Scores:
        """Return the full result, on every process."""
        results = {name: d for part in comm.all_gather(self._results) for name, d in part.items()}
        return self.scorer(self.scenes, results, self.classes)

    def evaluate(self) -> dict[str, dict[str, float]]:
        return {"bbox": {k: v for k, v in self.scores().summary.items() if v is not None}}

    def _convert(self, instances: Instances) -> Detections:
        boxes = instances.pred_boxes.tensor.double().cpu().numpy()
        polygons = boxes_to_polygons(boxes) if boxes.shape[1] == 5 else envelopes_to_polygons(boxes)
        names = np.array([*self.classes, UNKNOWN])[instances.pred_classes.cpu().numpy()]
        return Detections(polygons, names, instances.scores.double().cpu().numpy())


class DotaEvaluator(SceneEvaluator):
    """Takes the options of `DotaScorer`."""

    def __init__(self, *, scenes: Sequence[Scene], classes: Sequence[str], **options: Any) -> None:
        super().__init__(scenes=scenes, classes=classes, scorer=DotaScorer(**options))


class OpenSetEvaluator(SceneEvaluator):
    """Takes the options of `OpenSetScorer`. Unknown objects must be named "unknown"."""

    def __init__(self, *, scenes: Sequence[Scene], classes: Sequence[str], **options: Any) -> None:
        super().__init__(scenes=scenes, classes=classes, scorer=OpenSetScorer(**options))

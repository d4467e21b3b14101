"""Scoring the pseudo-labels against labels that the run hides from itself, for diagnosis."""

import logging
from dataclasses import replace

import torch
from detectron2.engine import HookBase
from detectron2.structures import Instances
from omegaconf import DictConfig

from d2ext.config import build, plain
from d2ext.data.labels import strip_unknown
from d2ext.data.loader import Batches, Recipe
from d2ext.data.preparation import TrainingData
from d2ext.engine.clock import Clock
from d2ext.engine.semi_trainer import SemiTrainer
from d2ext.errors import InputError
from d2ext.evaluation.matching import Overlaps
from d2ext.geometry.boxes import boxes_to_polygons
from d2ext.modeling.detector import select
from d2ext.modeling.precision import fast_precision
from d2ext.raster.windows import Tiling
from d2ext.records import Detections, Kind, Objects, Scene

logger = logging.getLogger(__name__)

_CROPS = 400


def hidden_batches(config: DictConfig, data: TrainingData, tiling: Tiling) -> Batches:
    """Return crops of the unlabeled images, with the labels that `data.labeled` took from them."""
    everything = {"labeled": None, "label_kind": None, "label_noise": 0.0, "val": None}
    whole = build(plain(config.data) | everything)
    unlabeled = {scene.name for scene in data.unlabeled}
    scenes = [s for s in (*whole.labeled, *strip_unknown(whole.validation)) if s.name in unlabeled]
    if not scenes:
        raise InputError("train.audits needs hidden labels: hide some with --labeled.")
    recipe = build(config.dataloader)
    # Upright, since a turned horizontal box is no longer its object's envelope.
    geometry = replace(recipe.geometry, rotation=0.0)
    recipe = Recipe(crop=recipe.crop, labeled=recipe.unlabeled, unlabeled=1, geometry=geometry)
    return Batches(
        labeled=scenes, unlabeled=(), classes=data.classes, tiling=tiling, recipe=recipe, seed=(0,)
    )


class Audit(HookBase):
    """Logs the precision and recall of the pseudo-labels, `count` times after burn-in.

    It has the teacher label crops of its own, so the hidden labels never meet a training batch.
    """

    def __init__(self, *, semi: SemiTrainer, batches: Batches, clock: Clock, count: int) -> None:
        self._semi, self._batches, self._clock, self._count = semi, batches, clock, count

    def after_step(self) -> None:
        if self._clock.ended_part(self._count) and self._semi.past_burn_in:
            precision, recall = self._measure()
            for name, value in (("precision", precision), ("recall", recall)):
                self.trainer.storage.put_scalar(f"pseudo/{name}", value, smoothing_hint=False)
            logger.info(
                f"Step {self._clock.step}: pseudo-labels have precision {precision:.1f} and "
                f"recall {recall:.1f}."
            )

    def _measure(self) -> tuple[float, float]:
        student, teacher = self._semi.student, self._semi.teacher
        detector, found = student.detector, {}
        scenes: list[Scene] = []
        batches = (self._batches[step].labeled.to(detector.device) for step in range(_CROPS))
        while len(scenes) < _CROPS:
            views = next(batches)
            size = views.images.shape[-1]
            with torch.no_grad(), fast_precision(detector.device, student.amp):
                drawn = student.method.pseudo_label(teacher, views.images).as_boxes(size)
            if drawn is None:
                return 0.0, 0.0
            for truth, boxes, scores, classes in zip(views.instances, *drawn, strict=True):
                scores = scores * (classes < len(self._batches.classes))
                kept = select(boxes, scores, None, detector.nms_threshold)
                scenes.append(Scene(str(len(scenes)), None, _objects(truth, size)))
                found[scenes[-1].name] = Detections(
                    boxes_to_polygons(boxes[kept].double().cpu().numpy()),
                    classes[kept].cpu().numpy().astype(str),
                    scores[kept].double().cpu().numpy(),
                )
        rotated = any(Kind.RBOX in scene.objects.kinds for scene in scenes if scene.objects)
        overlaps = Overlaps.measure(scenes, found, envelopes=not (rotated and detector.rotated))
        outcome = overlaps.match(0.5)
        hits, given, due = (
            int(x.sum()) for x in (outcome.correct, ~outcome.ignored, outcome.counted)
        )
        return 100 * hits / max(given, 1), 100 * hits / max(due, 1)


def _objects(truth: Instances, size: int) -> Objects:
    """Objects that the crop cuts are difficult: neither to be found, nor wrong to find."""
    polygons = boxes_to_polygons(truth.gt_boxes.tensor.double().cpu().numpy())
    cut = ((polygons < 0) | (polygons > size)).any(axis=(1, 2))
    names = truth.gt_classes.cpu().numpy().astype(str)
    return Objects(polygons, names, truth.gt_kinds.cpu().numpy(), cut)

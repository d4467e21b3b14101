"""From the user's folders to the labeled, unlabeled and validation scenes of one run."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from d2ext.data import labels
from d2ext.data.check import check_dataset
from d2ext.data.sources import load_source
from d2ext.data.splits import hold_out, keep_labeled, split_hash, without_labels
from d2ext.errors import InputError
from d2ext.formats.images import find_images
from d2ext.records import UNKNOWN, Dataset, Kind, Scene

logger = logging.getLogger(__name__)

_PATH_OPTIONS = ("images", "labeled_area")  # these belong to one data set
_MOST_HELD_OUT = 50  # scenes: enough to choose a threshold, and quick to score


@dataclass(frozen=True)
class TrainingData:
    """The scenes of a run. Whatever training must not know is already gone from them.

    Attributes:
        known: From the data's class names to the model's.
        split: A hash of which scenes are labeled.
        had_rotated: Whether the source has rotated boxes, which any weaker labels then stem from.
    """

    labeled: list[Scene]
    unlabeled: list[Scene]
    validation: list[Scene]
    known: dict[str, str]
    split: str
    had_rotated: bool

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.known.values()))

    @property
    def fingerprint(self) -> str:
        """A hash of the images' names and of the labels themselves, wherever they are stored."""
        digest = hashlib.sha256()
        for scenes in (self.labeled, self.unlabeled, self.validation):
            digest.update(split_hash(scenes).encode())
            for objects in (scene.objects for scene in scenes if scene.objects):
                digest.update(np.round(objects.polygons * 100).astype("<i8").tobytes())
                digest.update(repr([objects.names.tolist(), objects.kinds.tolist()]).encode())
            digest.update(b"".join(s.labeled_area.wkb for s in scenes if s.labeled_area))
        return digest.hexdigest()[:12]

    @property
    def kinds(self) -> set[Kind]:
        return {
            Kind(k) for scene in self.labeled if scene.objects for k in set(scene.objects.kinds)
        }


def prepare_data(
    *,
    train: str | None,
    val: str | None = None,
    unlabeled: Sequence[str] = (),
    reader: dict[str, Any] | None = None,
    labeled: str | None = None,
    label_kind: str | None = None,
    label_noise: float = 0.0,
    known: Sequence[str] = (),
    use_unlabeled: bool = True,
    held_out: float = 0.1,
    min_side: float = 1.0,
    seed: int = 0,
) -> TrainingData:
    """Read, check, split and weaken the data.

    Args:
        train, val: A folder or file of labels, or a name in `DatasetCatalog`.
        unlabeled: More images, without labels.
        reader: Options for `load_dataset`.
        labeled: A list file or a percentage: the scenes that keep their labels.
        label_kind: What to reduce the labels to; see `labels.parse_kinds`.
        label_noise: See `labels.add_noise`.
        known: See `labels.parse_known`.
        use_unlabeled: False gives the labeled-only baseline.
        held_out: Without `val`, the share of the labeled scenes to validate on.
        min_side: Thinner boxes, in pixels, are left out.
        seed: For the split, the mixture of kinds and the noise.
    """
    if not train:
        raise InputError("No training data. Give --data with a folder or file of labels.")
    dataset = load_checked(str(train), **(reader or {}))
    scenes = [scene for scene in dataset.scenes if scene.image]
    if labeled:
        scenes = keep_labeled(scenes, str(labeled), seed=seed)
    had_rotated = any(Kind.RBOX in scene.objects.kinds for scene in scenes if scene.objects)
    if label_noise:
        scenes = labels.add_noise(scenes, label_noise, seed=seed)
    scenes, slivers = labels.drop_slivers(scenes, min_side)
    if slivers:
        logger.warning(f"Left out {slivers} boxes that are thinner than {min_side:g} px.")
    if label_kind:
        scenes = labels.weaken(scenes, labels.parse_kinds(label_kind), seed=seed)
    mapping = labels.parse_known([str(name) for name in known], dataset.classes)
    scenes = labels.rename_classes(scenes, mapping)
    split = split_hash(scenes)

    with_labels = [scene for scene in scenes if scene.objects is not None]
    if val:
        validation = _validation_scenes(str(val), mapping, dataset.classes, reader or {})
        if shared := _files(validation) & _files(with_labels):
            logger.warning(f"{len(shared)} --val images are also trained on, which flatters AP.")
    else:
        with_labels, validation = _hold_out(with_labels, held_out, seed)
    with_labels = labels.strip_unknown(with_labels)
    if not labels.count_objects(with_labels):
        raise InputError(
            f"{train}: no labeled object of a known class is left to train on. "
            "Check the labels with `d2ext check`, and the --labeled and --known options."
        )
    extra = find_images([Path(path) for path in unlabeled]) if unlabeled else []
    without = _unlabeled_scenes([*scenes, *extra], validation) if use_unlabeled else []
    return TrainingData(with_labels, without, validation, mapping, split, had_rotated)


def load_checked(source: str, **reader: Any) -> Dataset:
    """Load a data set, show what `d2ext check` would warn of, and stop on what it would refuse."""
    paths = {key: Path(reader[key]) for key in _PATH_OPTIONS if key in reader}
    dataset = load_source(source, **reader | paths)
    report = check_dataset(dataset)
    if report.errors:
        more = f" (`d2ext check` lists all {len(report.errors)})" * (len(report.errors) > 1)
        raise InputError(report.errors[0] + more)
    for note in dataset.notes:
        logger.info(note)
    for warning in report.warnings:
        if warning not in dataset.notes:
            logger.warning(warning)
    return dataset


def _validation_scenes(
    source: str, known: dict[str, str], classes: Sequence[str], reader: dict[str, Any]
) -> list[Scene]:
    options = {key: value for key, value in reader.items() if key not in _PATH_OPTIONS}
    if "images" in reader and not any(s.image for s in load_source(source, **options).scenes):
        options["images"] = reader["images"]
    dataset = load_checked(source, **options)
    if strangers := sorted(set(dataset.classes) - {*classes, *known, *known.values(), UNKNOWN}):
        logger.warning(f"{source}: {', '.join(strangers)} not in the training data, so unknown.")
    scenes = labels.scenes_to_score(dataset.scenes, known)
    if not labels.count_objects(labels.strip_unknown(scenes)):
        raise InputError(f"{source}: has no object of a known class. Give other --val data.")
    return scenes


def _hold_out(scenes: list[Scene], share: float, seed: int) -> tuple[list[Scene], list[Scene]]:
    validation: list[Scene] = []
    if share:
        # Chosen by their known objects, or they might hold nothing that can be scored.
        whole = dict(zip(labels.strip_unknown(scenes), scenes, strict=True))
        scenes, held = hold_out(list(whole), fraction=share, at_most=_MOST_HELD_OUT, seed=seed)
        validation = [whole[scene] for scene in held]
    if validation:
        logger.info(f"No --val given: holding out {len(validation)} labeled images to validate on.")
    else:
        logger.warning(
            "No --val given and no images held out: the model will be the last weights, "
            "unvalidated, with a default score threshold."
        )
    return scenes, validation


def _unlabeled_scenes(scenes: Sequence[Scene], validation: Sequence[Scene]) -> list[Scene]:
    """Return each image with unlabeled ground once, but none that is validated on."""
    taken = _files(validation)
    result = []
    for scene in scenes:
        assert scene.image is not None
        path = scene.image.resolve()
        if path not in taken and (scene.objects is None or scene.labeled_area is not None):
            result.append(without_labels(scene))
        taken.add(path)
    return result


def _files(scenes: Sequence[Scene]) -> set[Path]:
    return {scene.image.resolve() for scene in scenes if scene.image}

"""Data sets in Detectron2's `DatasetCatalog`: registering ours, and reading anyone's.

Our dicts follow Detectron2's standard format, with these further keys:

- per image: `labeled` (False if nobody labeled it), and where they apply, `origin` (the fields of
  `Origin`) and `labeled_area` (WKT);
- per annotation: `polygon` (four corners), `kind` (a `Kind`) and `difficult`.
"""

import difflib
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode

from d2ext.data.builtin import builtin_sets
from d2ext.errors import InputError
from d2ext.formats.images import unique_names
from d2ext.geometry.boxes import (
    Floats,
    boxes_to_polygons,
    envelopes_to_polygons,
    polygons_to_boxes,
    polygons_to_envelopes,
)
from d2ext.raster.info import describe
from d2ext.records import Dataset, Kind, Objects, Origin, Scene

Record = dict[str, Any]

_loaders: dict[str, Callable[[], Dataset]] = {}


def register(name: str, load: Callable[[], Dataset], **metadata: Any) -> None:
    """Register a data set without reading it. `thing_classes` is set on loading, if not given."""
    DatasetCatalog.register(name, lambda: to_dicts(load_registered(name)))
    MetadataCatalog.get(name).set(**metadata)
    _loaders[name] = load


def register_builtin() -> None:
    """Register DOTA, DIOR and the pine data. Call it again after adding a pine region."""
    for name, (load, metadata) in builtin_sets().items():
        if name not in DatasetCatalog:
            register(name, load, **metadata)


def load_registered(name: str) -> Dataset:
    """Load a built-in data set, or one that was registered in Detectron2's standard format."""
    register_builtin()
    if name not in DatasetCatalog:
        close = difflib.get_close_matches(name, DatasetCatalog.list())
        hint = f"Did you mean {' or '.join(close)}?" if close else "Check the spelling."
        raise InputError(f"{name}: no such file, folder or registered data set. {hint}")
    metadata = MetadataCatalog.get(name)
    if name in _loaders:
        # Skipping the dicts keeps the notes, and spares reading the header of every image.
        dataset = _loaders[name]()
        # Metadata refuses a changed value, but the user's labels can gain a class.
        vars(metadata)["thing_classes"] = list(dataset.classes)
        return dataset
    records = DatasetCatalog.get(name)  # COCO's loader sets the classes as it runs
    try:
        return from_dicts(records, metadata.get("thing_classes", ()))
    except (KeyError, ValueError) as error:
        cause = f"a dict lacks the key {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f"{name}: {cause}. Register it in Detectron2's standard format, with thing_classes."
        ) from error


def to_dicts(dataset: Dataset) -> list[Record]:
    """Return Detectron2's dicts: XYWHA boxes if any label is rotated, and XYXY boxes otherwise."""
    rotated = any(s.objects and (s.objects.kinds == Kind.RBOX).any() for s in dataset.scenes)
    ids = {name: index for index, name in enumerate(dataset.classes)}
    records = []
    for scene in dataset.scenes:
        if scene.image is None:
            raise InputError(f"{scene.label_file or scene.name}: has no image. Add the image.")
        info = describe(scene.image)
        record: Record = {
            "file_name": str(scene.image),
            "image_id": scene.name,
            "height": info.height,
            "width": info.width,
            "labeled": scene.objects is not None,
            "annotations": _annotations(scene.objects or Objects(), ids, rotated),
        }
        if scene.origin:
            record["origin"] = asdict(scene.origin)
        if scene.labeled_area is not None:
            record["labeled_area"] = scene.labeled_area.wkt
        records.append(record)
    return records


def from_dicts(records: Sequence[Record], classes: Sequence[str]) -> Dataset:
    """Read Detectron2's dicts. An image without the key `annotations` is unlabeled."""
    images = [Path(record["file_name"]) for record in records]
    scenes = [
        Scene(
            name=name,
            image=image,
            objects=_objects(record, classes),
            labeled_area=shapely.from_wkt(record.get("labeled_area")),
            origin=Origin(**record["origin"]) if "origin" in record else None,
        )
        for record, image, name in zip(records, images, unique_names(images), strict=True)
    ]
    return Dataset(tuple(sorted(scenes, key=lambda s: s.name)), tuple(classes), "detectron2")


def _annotations(objects: Objects, ids: dict[str, int], rotated: bool) -> list[Record]:
    boxes = (polygons_to_boxes if rotated else polygons_to_envelopes)(objects.polygons)
    columns = (boxes, objects.names, objects.polygons, objects.kinds, objects.difficult)
    return [
        {
            "bbox": box,
            "bbox_mode": BoxMode.XYWHA_ABS if rotated else BoxMode.XYXY_ABS,
            "category_id": ids[name],
            "iscrowd": 0,
            "polygon": polygon,
            "kind": kind,
            "difficult": difficult,
        }
        for box, name, polygon, kind, difficult in zip(*(c.tolist() for c in columns), strict=True)
    ]


def _objects(record: Record, classes: Sequence[str]) -> Objects | None:
    if "annotations" not in record or not record.get("labeled", True):
        return None
    rows = record["annotations"]
    for row in rows:
        if not 0 <= row["category_id"] < len(classes):
            raise ValueError(
                f"{record['file_name']} has the category_id {row['category_id']}, "
                f"but there are {len(classes)} classes"
            )
    polygons = np.array([_polygon(row, record) for row in rows], float).reshape(-1, 4, 2)
    return Objects(
        polygons=polygons,
        names=np.array([classes[row["category_id"]] for row in rows], str),
        kinds=np.array([_kind(*pair) for pair in zip(rows, polygons, strict=True)], np.int64),
        difficult=np.array([row.get("difficult") or row.get("iscrowd") for row in rows], bool),
    )


def _polygon(row: Record, record: Record) -> Floats:
    if "polygon" in row:
        return np.reshape(row["polygon"], (4, 2))
    box, mode = np.array(row["bbox"], float), BoxMode(row["bbox_mode"])
    if mode == BoxMode.XYWHA_ABS:
        return boxes_to_polygons(box.reshape(5))
    # BoxMode.convert refuses the two relative modes.
    if mode in (BoxMode.XYWH_ABS, BoxMode.XYWH_REL):
        box[2:] += box[:2]
    if mode in (BoxMode.XYXY_REL, BoxMode.XYWH_REL):
        box *= [record["width"], record["height"]] * 2
    return envelopes_to_polygons(box.reshape(4))


def _kind(row: Record, polygon: Floats) -> Kind:
    if "kind" in row:
        return Kind(row["kind"])
    if (polygon == polygon[0]).all():
        return Kind.POINT
    return Kind.RBOX if row["bbox_mode"] == BoxMode.XYWHA_ABS else Kind.HBOX

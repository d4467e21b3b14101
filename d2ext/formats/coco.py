"""COCO JSON, also as CVAT, Roboflow and Label Studio write it."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from d2ext.errors import InputError
from d2ext.formats.shapes import ObjectList, turned_outline, upright_outline
from d2ext.formats.source import Format, Size, Source
from d2ext.formats.text import read_head, read_text, to_numbers
from d2ext.geometry.boxes import polygons_to_envelopes, signed_areas
from d2ext.records import Kind, Objects, Scene

_SECTION = re.compile(r'"(images|annotations|categories|licenses)"\s*:\s*\[|"info"\s*:\s*\{')
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")  # Label Studio adds it to file names

Entry = dict[str, Any]


def write_file(
    images: Sequence[tuple[int, str, Size, Objects]], classes: Sequence[str], path: Path
) -> None:
    """Write each (id, file name, size, objects). A turned box is a polygon in `segmentation`."""
    ids = {name: number for number, name in enumerate(classes, 1)}
    entries, annotations = [], []
    for image_id, file_name, (width, height), objects in images:
        entries.append({"id": image_id, "file_name": file_name, "width": width, "height": height})
        annotations += [
            {"image_id": image_id, "category_id": ids[name], **shape}
            for name, shape in zip(objects.names, _shapes(objects), strict=True)
        ]
    content = {
        "info": {},  # pycocotools' loadRes copies it
        "images": entries,
        "categories": [{"id": number, "name": name} for name, number in ids.items()],
        "annotations": [{"id": number, **entry} for number, entry in enumerate(annotations, 1)],
    }
    # Escapes keep the file readable by pycocotools, which opens it in the system's encoding.
    path.write_text(json.dumps(content) + "\n", encoding="ascii")


def _shapes(objects: Objects) -> Iterator[Entry]:
    polygons = objects.polygons.round(2)
    boxes = polygons_to_envelopes(polygons)
    boxes[:, 2:] -= boxes[:, :2]
    areas = abs(signed_areas(polygons))
    columns = boxes.round(2), polygons.reshape(-1, 8), areas, objects.kinds, objects.difficult
    for box, corners, area, kind, hard in zip(*(each.tolist() for each in columns), strict=True):
        yield {
            "bbox": box,
            "segmentation": [corners] if kind == Kind.RBOX else [],
            "area": round(area, 2),
            "iscrowd": 0,
            "difficult": int(hard),
        }


def _recognizes(path: Path) -> bool:
    head = read_head(path)
    return head.lstrip().startswith("{") and bool(_SECTION.search(head))


def _read(files: Sequence[Path], source: Source) -> Iterator[Scene]:
    for file in files:
        try:
            content = json.loads(read_text(file))
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError(f"{file}: is not valid JSON ({error}). Export it again.") from error
        yield from _scenes(content, file, source)


def _scenes(content: Any, file: Path, source: Source) -> Iterator[Scene]:
    images = _by_id(content, "images", "file_name", file)
    if "annotations" not in content:  # a test set
        source.notes.add("These files have no annotations, so their images are unlabeled", file)
        yield from (_scene(image, file, source) for image in images.values())
        return
    categories = _by_id(content, "categories", "name", file)
    objects = {image_id: ObjectList(file) for image_id in images}
    used = set()
    for number, entry in enumerate(_section(content, "annotations", file), 1):
        where = f"{file}, annotation {number} (id {entry.get('id')})"
        image_id, category_id = str(entry.get("image_id")), str(entry.get("category_id"))
        if image_id not in images:
            raise InputError(f"{where}: image {image_id} is not in `images`. Add it there.")
        if category_id not in categories:
            raise InputError(f"{where}: class {category_id} is not in `categories`. Add it there.")
        used.add(category_id)
        difficult = any(entry.get(key) in (1, "1") for key in ("iscrowd", "ignore", "difficult"))
        name = str(categories[category_id]["name"])
        objects[image_id].add(name, _outline(entry, where), difficult=difficult)
    # Roboflow lists the project itself as a category, and as the parent of the real ones.
    parents = {str(c.get("supercategory")) for key, c in categories.items() if key != "0"}
    for key, category in categories.items():
        if key in used or key != "0" or str(category["name"]) not in parents:
            source.classes.append(str(category["name"]))
    for image_id, image in images.items():
        yield replace(_scene(image, file, source), objects=objects[image_id].build())


def _section(content: Any, key: str, file: Path) -> list[Entry]:
    entries = content.get(key) if isinstance(content, dict) else None
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise InputError(f"{file}: has no list of `{key}`. Export the labels as COCO.")
    return entries


def _by_id(content: Any, key: str, needed: str, file: Path) -> dict[str, Entry]:
    entries = {}
    for number, entry in enumerate(_section(content, key, file), 1):
        where = f"{file}, entry {number} of `{key}`"
        if entry.get("id") is None or entry.get(needed) in (None, ""):
            raise InputError(f"{where}: needs both `id` and `{needed}`. Add them.")
        if str(entry["id"]) in entries:
            raise InputError(f"{where}: repeats the id {entry['id']}. Give each entry its own.")
        entries[str(entry["id"])] = entry
    return entries


def _scene(image: Entry, file: Path, source: Source) -> Scene:
    scene = source.scene_named(str(image["file_name"]), file)
    if scene.image is None:  # Label Studio states an address, such as /data/upload/1/3fa85f64-a.jpg
        name = Path(unquote(scene.name).rpartition("?d=")[2]).name
        for guess in (name, _UPLOAD_PREFIX.sub("", name)):
            scene = replace(scene, image=scene.image or source.scene_named(guess, file).image)
    source.compare_size(scene, [image.get("width"), image.get("height")])
    return scene


def _outline(entry: Entry, where: str) -> list[float]:
    """Read the most telling of an annotation's shapes."""
    parts = entry.get("segmentation")
    if isinstance(parts, list) and any(parts):  # a mask is a dictionary, and gives way to the box
        parts = parts if all(isinstance(part, list) for part in parts) else [parts]
        if any(len(part) % 2 for part in parts):
            raise InputError(f"{where}: a polygon has an x without a y. Correct `segmentation`.")
        return to_numbers((value for part in parts for value in part), f"{where}, segmentation")
    keypoints = entry.get("keypoints")
    if isinstance(keypoints, list) and len(keypoints) == 3 and keypoints[2]:
        return to_numbers(keypoints[:2], f"{where}, keypoints")
    box = entry.get("bbox")
    if not isinstance(box, list) or len(box) != 4:
        raise InputError(
            f"{where}: `bbox` is not [x, y, width, height]. Correct it; "
            "write a turned box as a polygon in `segmentation`."
        )
    x, y, w, h = to_numbers(box, f"{where}, bbox")
    attributes = entry.get("attributes")
    if isinstance(attributes, dict) and attributes.get("rotation"):  # CVAT: the box before turning
        (clockwise,) = to_numbers([attributes["rotation"]], f"{where}, rotation")
        return turned_outline(x + w / 2, y + h / 2, w, h, clockwise)
    return upright_outline(x, y, x + w, y + h)


FORMAT = Format("coco", (".json",), _recognizes, _read)

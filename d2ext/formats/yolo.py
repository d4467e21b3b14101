"""YOLO text: a file per image, with a class number and fractions of the image's size per line.

A line is `class cx cy w h`, or `class x1 y1 x2 y2 ...` for an oriented box or a polygon.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from d2ext.errors import InputError
from d2ext.formats.images import stated_path
from d2ext.formats.shapes import ObjectList, upright_outline
from d2ext.formats.source import Format, Size, Source
from d2ext.formats.text import (
    content_lines,
    first_line,
    format_number,
    is_number,
    read_text,
    split_fields,
    to_numbers,
)
from d2ext.geometry.boxes import polygons_to_envelopes
from d2ext.records import Objects, Scene

_MAX_FRACTION = 2  # a corner can lie outside the image, but more than this is in pixels
_FOLDERS_UP = 3  # from labels/train, or train/labels, to the data set's root
_NAME_LISTS = ("classes.txt", "classes.names", "obj.names", "_darknet.labels")

Names = dict[int, str]


def read_objects(path: Path, size: Size, names: Names | None) -> Objects:
    """Read one image's labels. Without `names`, a class is named by its number."""
    objects = ObjectList(path)
    for number, line in content_lines(read_text(path)):
        where = f"{path}, line {number}"
        fields = split_fields(line)
        index, *values = to_numbers(fields, where) or [-1.0]
        if not is_row(fields):
            raise InputError(
                f"{where}: is not `class cx cy w h` or `class x1 y1 x2 y2 ...`, as a whole number "
                "and fractions of the image's size. Correct the line."
            )
        if names is not None and index not in names:
            raise InputError(
                f"{where}: class {index:g} has no name. Add it to the list of class names, "
                f"which has {len(names)} and counts from 0."
            )
        if len(values) == 4:
            cx, cy, w, h = values
            values = upright_outline(cx - w / 2, cy - h / 2, cx + w / 2, cy + h / 2)
        outline = [value * size[i % 2] for i, value in enumerate(values)]
        objects.add(names[int(index)] if names else str(int(index)), outline)
    return objects.build()


def write_objects(
    objects: Objects, path: Path, size: Size, ids: Mapping[str, int], *, oriented: bool
) -> None:
    """Write one image's labels, as corners or else as upright boxes."""
    rows = (objects.polygons / size).reshape(-1, 8)
    if not oriented:
        low, high = np.split(polygons_to_envelopes(objects.polygons / size), 2, axis=1)
        rows = np.hstack([(low + high) / 2, high - low])
    lines = [
        f"{ids[name]} {' '.join(format_number(value, 8) for value in row)}\n"
        for name, row in zip(objects.names.tolist(), rows.tolist(), strict=True)
    ]
    path.write_text("".join(lines), encoding="utf-8")


def write_names(classes: Sequence[str], path: Path) -> None:
    """Write the data.yaml of a folder with images/ and labels/."""
    config = {"train": "images", "val": "images", "names": dict(enumerate(map(str, classes)))}
    path.write_text(yaml.safe_dump(config, allow_unicode=True, sort_keys=False), encoding="utf-8")


def is_row(fields: Sequence[str]) -> bool:
    if len(fields) < 5 or len(fields) % 2 == 0 or not all(map(is_number, fields)):
        return False
    index, *values = map(float, fields)
    return index >= 0 and index.is_integer() and max(map(abs, values)) <= _MAX_FRACTION


def is_name_list(path: Path) -> bool:
    return path.name.lower() in _NAME_LISTS


def is_config(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml") and path.is_file()


def label_folders(config: Path) -> list[Path]:
    """Return the folders with the labels of the splits that a data.yaml names."""
    folders: dict[Path, None] = {}
    for key, entry in _read_config(config).items():
        if key in ("train", "val", "test") and isinstance(entry, str) and entry:
            # The path is often from another computer, or from a folder below, as Roboflow's is.
            parts = ["labels" if part == "images" else part for part in stated_path(entry).parts]
            parts = [part for part in parts if part not in ("/", "..")]
            tails = (config.parent.joinpath(*parts[start:]) for start in range(len(parts)))
            if folder := next(filter(Path.is_dir, tails), None):
                folders[folder] = None
    if not folders:
        raise InputError(f"{config}: names no folder that lies beside it. Give the labels' folder.")
    return list(folders)


def _names_in(folder: Path) -> Names | None:
    """Return the class names that a YAML file or a list in this folder gives."""
    files = sorted(
        (file for file in folder.iterdir() if not file.name.startswith(".")),
        key=lambda file: file.stem.lower() not in ("data", "dataset"),
    )
    for file in files:
        if is_config(file) and (names := _names_in_yaml(file)):
            return names
    for file in filter(is_name_list, files):
        return dict(enumerate(filter(None, map(str.strip, read_text(file).splitlines())))) or None
    return None


def _read_config(path: Path) -> dict[str, Any]:
    try:
        # This loader keeps all values text: a class may be called "no" or "007".
        config = yaml.load(read_text(path), yaml.BaseLoader)
    except yaml.YAMLError as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{path}: is not valid YAML ({cause}). Correct it.") from error
    return config if isinstance(config, dict) else {}


def _names_in_yaml(path: Path) -> Names | None:
    # Other programs' YAML files lie around too, and their faults do not matter.
    names = _read_config(path).get("names") if "names" in read_text(path) else None
    if not names:
        return None
    if isinstance(names, list):
        names = {str(index): name for index, name in enumerate(names)}
    if not isinstance(names, dict) or not all(
        index.isdecimal() and isinstance(name, str) and name for index, name in names.items()
    ):
        raise InputError(f"{path}: cannot read `names`. Write it like `names: [tree, car]`.")
    return {int(index): name.strip() for index, name in names.items()}


def _recognizes(path: Path) -> bool:
    fields = split_fields(first_line(path))
    if len(fields) > 100:  # the head may end inside a long polygon
        fields = fields[:99]
    # Five numbers in pixels are claimed too, so that the reader can say what is wrong.
    return is_row(fields) or (len(fields) in (5, 6) and all(map(is_number, fields)))


def _read(files: Sequence[Path], source: Source) -> Iterator[Scene]:
    names_in = cache(_names_in)

    @cache
    def names_for(folder: Path) -> Names | None:
        nearby = [folder, *folder.absolute().parents][:_FOLDERS_UP]
        names = next(filter(None, map(names_in, nearby)), None)
        if names is None:
            source.notes.add("No data.yaml or classes.txt names the classes, so numbers do", folder)
        source.classes += [name for _, name in sorted((names or {}).items())]
        return names

    for file in files:
        image = source.image_beside(file)
        size = source.size_of(image)
        objects = read_objects(file, size or (1, 1), names_for(file.parent))
        if size is None:
            source.notes.add("YOLO labels cannot be placed without a readable image", file)
        yield Scene(str(file), image, objects if size else None, file)


FORMAT = Format("yolo", (".txt",), _recognizes, _read, per_image=True)

"""DOTA text: a file per image, with `x1 y1 x2 y2 x3 y3 x4 y4 class difficulty` per line."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from d2ext.errors import InputError
from d2ext.formats import yolo
from d2ext.formats.shapes import ObjectList
from d2ext.formats.source import Format, Source
from d2ext.formats.text import (
    content_lines,
    first_line,
    format_number,
    is_number,
    read_text,
    split_fields,
    to_numbers,
)
from d2ext.records import Objects, Scene

_HEADER = re.compile(r"(imagesource|gsd|acquisition dates)\s*:", re.IGNORECASE)


def read_objects(path: Path) -> Objects:
    objects = ObjectList(path)
    for number, line in content_lines(read_text(path)):
        if _HEADER.match(line):
            continue
        where = f"{path}, line {number}"
        fields = split_fields(line)
        words = fields[8:]
        difficulty = words.pop() if len(words) > 1 and is_number(words[-1]) else "0"
        if not words or (len(words) > 1 and is_number(words[0])):
            raise InputError(
                f"{where}: is not `x1 y1 x2 y2 x3 y3 x4 y4 class difficulty`. Correct the line."
            )
        if float(difficulty) not in (0, 1, 2):
            raise InputError(
                f"{where}: the difficulty is {difficulty}. Write 0, 1 or 2 after the class."
            )
        objects.add(" ".join(words), to_numbers(fields[:8], where), difficult=float(difficulty) > 0)
    return objects.build()


def write_objects(objects: Objects, path: Path) -> None:
    """Write one image's labels. A point becomes four equal corners."""
    columns = objects.polygons.reshape(-1, 8), objects.names, objects.difficult
    rows = zip(*(column.tolist() for column in columns), strict=True)
    lines = [
        f"{' '.join(map(format_number, corners))} {class_word(name)} {difficult:d}\n"
        for corners, name, difficult in rows
    ]
    path.write_text("".join(lines), encoding="utf-8")


@cache
def class_word(name: str) -> str:
    """Return a class name as one word, since DOTA's readers split lines at spaces."""
    return re.sub(r"[\s,;]+", "-", name)


def _recognizes(path: Path) -> bool:
    if path.name.startswith(("Task1_", "Task2_")):  # detections, which may be all numbers
        return False
    line = first_line(path)
    fields = split_fields(line)
    has_corners = len(fields) > 8 and all(map(is_number, fields[:8]))
    return bool(_HEADER.match(line)) or (has_corners and not yolo.is_row(fields))


def _read(files: Sequence[Path], source: Source) -> Iterator[Scene]:
    for file in files:
        yield Scene(str(file), source.image_beside(file), read_objects(file), file)


FORMAT = Format("dota", (".txt",), _recognizes, _read, per_image=True)

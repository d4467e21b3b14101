"""A CSV file with a box or a point per row, such as DeepForest's."""

import csv
import io
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import shapely

from d2ext.errors import InputError
from d2ext.formats import fields
from d2ext.formats.shapes import ObjectList, outline_of, upright_outline
from d2ext.formats.source import Format, Source
from d2ext.formats.text import counted, read_head, read_text, to_numbers
from d2ext.records import Scene

_SEPARATORS = ",;\t|"
_TITLE_ROWS = 10
_SHAPES = (
    tuple(f"{axis}{corner}" for corner in "1234" for axis in "xy"),
    ("xmin", "ymin", "xmax", "ymax"),
    ("x1", "y1", "x2", "y2"),
    ("geometry",),
    ("x", "y"),
)
_SIZES = ("w", "h", "width", "height")


def _rows(text: str, separator: str, file: Path) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"{file}, line {reader.line_num}: {error}. Check its quotes.") from error


def _shape_columns(header: Sequence[str]) -> list[str]:
    """Return the columns of the most telling shape that the header has in full."""
    for shape in _SHAPES:
        columns = [column for name in shape if (column := fields.find_field(header, [name]))]
        if len(columns) == len(shape):
            return columns
    return []


def _find_header(file: Path) -> tuple[str, int] | None:
    """Return the separator, and the number of rows above the header."""
    head = read_head(file)
    for separator in _SEPARATORS:
        for skipped, (_, row) in enumerate(islice(_rows(head, separator, file), _TITLE_ROWS)):
            if _shape_columns(row):
                return separator, skipped
    return None


def _read(files: Sequence[Path], source: Source) -> Iterator[Scene]:
    found: dict[Path | str, tuple[Scene, ObjectList]] = {}
    entries = {file: list(_entries(file, source)) for file in files}
    scenes = source.scenes_named((row[0], file) for file, rows in entries.items() for row in rows)
    for file, rows in entries.items():
        for stated, name, outline, difficult in rows:
            scene = scenes[stated, file]
            key = scene.image or scene.name
            if key not in found:
                found[key] = scene, ObjectList(file)
            elif found[key][0].label_file != file:
                source.notes.add("The labels of several files were combined for", key)
            if outline:
                found[key][1].add(name, outline, difficult=difficult)
    return (replace(scene, objects=objects.build()) for scene, objects in found.values())


def _entries(file: Path, source: Source) -> Iterator[tuple[str, str, list[float], bool]]:
    """Yield each row's image, class, outline and difficulty. An empty image has no outline."""
    text = read_text(file)
    layout = _find_header(file)
    if layout is None:
        raise InputError(
            f"{file}: has no header with xmin, ymin, xmax and ymax, or with x and y, in pixels. "
            "Name the columns so in the first line."
        )
    separator, skipped = layout
    rows = islice(_rows(text, separator, file), skipped, None)
    _, header = next(rows)
    shape = _shape_columns(header)
    if len(shape) == 2 and fields.find_field(header, _SIZES):
        raise InputError(
            f"{file}: x and y beside a width or height could be a center or a corner. "
            "Give xmin, ymin, xmax and ymax, or for points, remove the size columns."
        )
    image_column = fields.find_field(header, fields.IMAGE)
    class_column = fields.class_field(header, file, source)
    difficult_column = fields.find_field(header, fields.DIFFICULT)
    only_image = "" if image_column else _only_image(file, source)
    for number, cells in rows:
        where = f"{file}, line {number}"
        if cells == header:  # files joined end to end
            continue
        if any(cells[len(header) :]) or len(cells) <= max(map(header.index, shape)):
            raise InputError(
                f"{where}: has {counted(len(cells), 'cell')} under {len(header)} column names. "
                f"Give each column one cell, with quotes around any that holds a {separator!r}."
            )
        row = dict(zip(header, cells + [""] * len(header), strict=False))
        image = row[image_column] if image_column else only_image
        if not image:
            raise InputError(f"{where}: its {image_column!r} is empty. Name the image.")
        values = [row[column] for column in shape]
        if separator == ";" and len(values) > 1:  # as spreadsheets with decimal commas save
            values = [value.replace(",", ".") for value in values]
        outline = _outline(values, where)
        name = file.stem
        if outline and class_column:
            name = fields.class_name(row[class_column], class_column, where)
        elif class_column and row[class_column] and not any(values):
            raise InputError(f"{where}: has a class but no coordinates. Add them, or remove it.")
        yield image, name, outline, bool(difficult_column and fields.is_true(row[difficult_column]))


def _outline(values: Sequence[str], where: str) -> list[float]:
    if not any(values):
        return []
    if len(values) == 1:
        geometry = shapely.from_wkt(values[0], on_invalid="ignore")
        if geometry is None or geometry.is_empty:
            raise InputError(f"{where}: cannot read its geometry. Write it like POINT (10 20).")
        return to_numbers(outline_of(geometry), where)
    numbers = to_numbers(values, where)
    if len(numbers) != 4:
        return numbers
    return upright_outline(*numbers) if any(numbers) else []  # DeepForest's empty image is 0,0,0,0


def _only_image(file: Path, source: Source) -> str:
    images = source.images.images
    image = source.image_beside(file) or (images[0] if len(images) == 1 else None)
    if image is None:
        raise InputError(
            f"{file}: does not say which image it labels. "
            "Add an image_path column, or give the image with --images."
        )
    return str(image)


FORMAT = Format("csv", (".csv", ".tsv"), lambda file: _find_header(file) is not None, _read)

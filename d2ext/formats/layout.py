"""How data sets are laid out: which files are the labels, and where the images are."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from d2ext.errors import InputError
from d2ext.formats import dota, yolo
from d2ext.formats.images import IMAGE_FOLDER, LABEL_FOLDER, absolute, list_files
from d2ext.formats.registry import FORMATS
from d2ext.formats.source import Format, Source
from d2ext.formats.text import read_head, some
from d2ext.raster.info import is_image

_SPLIT = re.compile(r"(?<![a-z])(train|val|test)(?:ing|val|id|idation)?(?![a-z])")
_NOT_LABELS = re.compile(r"readme.*|licen[cs]e.*|.*\.aux\.xml|.*\.(tif|shp)\.xml", re.IGNORECASE)


def choose_labels(
    path: Path, files: Sequence[Path], wanted: str | None, source: Source
) -> tuple[Format | None, list[Path]]:
    """Return the format of the labels among `files`, and their files."""
    formats = {known.name: known for known in FORMATS}
    wanted = "yolo" if wanted == "yolo-obb" else wanted
    if wanted is not None and wanted not in formats:
        raise InputError(f"{wanted!r} is not a label format. Use one of {', '.join(formats)}.")
    found, strays = _sort_by_format(files)
    chosen = formats[wanted] if wanted else _only_format(path, found, strays, source)
    labels = found.pop(chosen, []) if chosen else []
    if chosen:
        labels = _with_strays(chosen, labels, strays, source, alone=not path.is_dir())
        if not labels:  # the user knows better, or the reader will say what is wrong
            labels = [f for f in files if f.suffix.lower() in chosen.suffixes and _is_candidate(f)]
        if not labels:
            raise InputError(f"{path}: holds no {chosen.name} labels. Leave --format out.")
    used = set(labels)
    for other, unused in found.items():
        if unused := [file for file in unused if file not in used]:
            source.notes.add(
                f"The {other.name} labels in {_places(unused)} were not used; "
                f"--format {other.name} reads them instead"
            )
    for file in strays:
        if file not in used and "imagesets" not in str(file.parent).lower():
            source.notes.add("These files were not recognized as labels", file)
    return chosen, _without_dior_envelopes(labels, source)


def _is_candidate(file: Path) -> bool:
    return not (_NOT_LABELS.fullmatch(file.name) or yolo.is_name_list(file))


def _sort_by_format(files: Sequence[Path]) -> tuple[dict[Format, list[Path]], list[Path]]:
    """Return the files of each format, and the strays, which only have a format's suffix."""
    found: dict[Format, list[Path]] = defaultdict(list)
    strays = []
    for file in files:
        suffix = file.suffix.lower()
        possible = [known for known in FORMATS if suffix in known.suffixes]
        if possible and _is_candidate(file):
            match = next((known for known in possible if known.recognizes(file)), None)
            (found[match] if match else strays).append(file)
    # Text labels in one folder have one format. Reading the odd file shows what is wrong with it.
    if dota.FORMAT in found and yolo.FORMAT in found:
        fewer, more = sorted([dota.FORMAT, yolo.FORMAT], key=lambda known: len(found[known]))
        if {file.parent for file in found[fewer]} <= {file.parent for file in found[more]}:
            found[more] += found.pop(fewer)
    return dict(found), strays


def _only_format(
    path: Path, found: dict[Format, list[Path]], strays: Sequence[Path], source: Source
) -> Format | None:
    if not found:
        # Empty or broken label files give themselves away by being named after an image.
        for known in FORMATS:
            if known.per_image and _with_strays(known, [], strays, source, alone=not path.is_dir()):
                return known
        return None
    if len(found) == 1:
        return next(iter(found))
    if any(file.parent.name.lower() == "labeltxt" for file in found.get(dota.FORMAT, ())):
        return dota.FORMAT
    listed = "; ".join(f"{known.name} in {_places(files)}" for known, files in found.items())
    options = " or ".join(f"--format {known.name}" for known in found)
    raise InputError(f"{path}: holds labels in several formats ({listed}). Choose with {options}.")


def _with_strays(
    chosen: Format, labels: list[Path], strays: Sequence[Path], source: Source, *, alone: bool
) -> list[Path]:
    """Add the empty and the broken label files, which no format recognizes."""
    if not chosen.per_image:
        return labels
    folders = {file.parent for file in labels}

    def belongs(file: Path) -> bool:
        if labels and file.parent in folders and not read_head(file).strip():
            return True
        near = not labels or file.parent in folders or LABEL_FOLDER.fullmatch(file.parent.name)
        return alone or bool(near and source.image_beside(file))

    return sorted(
        labels + [f for f in strays if f.suffix.lower() in chosen.suffixes and belongs(f)]
    )


def _without_dior_envelopes(labels: list[Path], source: Source) -> list[Path]:
    """DIOR-R ships each image's labels twice."""
    folders = {file.parent.name for file in labels}
    if not {"Horizontal Bounding Boxes", "Oriented Bounding Boxes"} <= folders:
        return labels
    source.notes.add("Horizontal Bounding Boxes was not used; give that folder to read it instead")
    return [file for file in labels if file.parent.name != "Horizontal Bounding Boxes"]


def _places(files: Sequence[Path]) -> str:
    return some(files if len(files) == 1 else dict.fromkeys(file.parent for file in files))


def refuse_mixed_splits(path: Path, files: Sequence[Path], *, by_file: bool) -> None:
    """Raise if the files lie in folders of several splits, or if `by_file`, are named so."""
    splits: dict[str, Path] = {}
    for place in dict.fromkeys(file if by_file else file.parent for file in files):
        parts = place.relative_to(path).parts
        for depth, part in enumerate(parts, 1):
            if match := _SPLIT.search(part.lower()):
                splits.setdefault(match[1], path.joinpath(*parts[:depth]))
                break
    if len(splits) > 1:
        raise InputError(
            f"{path}: holds several splits, which must not be mixed. "
            f"Give one of them: {' or '.join(map(str, splits.values()))}."
        )


def images_near(labels: Path) -> list[Path]:
    """Return the images that go with a label file, or a folder of labels that holds none."""
    folder = labels if labels.is_dir() else labels.parent
    if folder.name in ("", ".."):
        folder = absolute(folder)
    if len(folder.parts) < 3:  # the search goes two folders up
        folder = absolute(folder)
    if not labels.is_dir() and (found := _images_in(folder, deep=False)):
        return found + _in_image_folders(folder)
    split = labels.stem.rpartition("_")[2]  # instances_train2017.json
    places = [] if labels.is_dir() else [folder / split, folder.parent / split]
    places = [p for place in places for p in (place, place.parent / "images" / split)]
    for depth, part in reversed(list(enumerate(folder.parts))):
        if LABEL_FOLDER.fullmatch(part):  # labels/train goes with images/train
            places.append(Path(*folder.parts[:depth], "images", *folder.parts[depth + 1 :]))
    for place in places:
        if split and place.is_dir() and (found := _images_in(place)):
            return found
    above = [folder.parent]
    if LABEL_FOLDER.fullmatch(folder.parent.name):  # Annotations/Oriented Bounding Boxes
        above.append(folder.parent.parent)
    for place in [folder, *above]:
        if found := _in_image_folders(place):
            return found
    inside = [] if labels.is_dir() else _images_in(folder)
    return inside or _images_in(folder.parent, deep=False)


def _in_image_folders(parent: Path) -> list[Path]:
    folders = [f for f in sorted(parent.iterdir()) if IMAGE_FOLDER.fullmatch(f.name) and f.is_dir()]
    return [image for folder in folders for image in _images_in(folder)]


def _images_in(folder: Path, *, deep: bool = True) -> list[Path]:
    return list(filter(is_image, list_files(folder) if deep else sorted(folder.iterdir())))

"""How data sets are laid out: where the images are, and what keeps their splits apart."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from d2ext.errors import InputError
from d2ext.formats.areas import is_area_file
from d2ext.formats.images import IMAGE_FOLDER, LABEL_FOLDER, absolute, fold, list_files
from d2ext.formats.source import Notes
from d2ext.formats.text import content_lines, read_text
from d2ext.raster.info import is_image
from d2ext.records import Scene

_SPLIT = re.compile(r"(?<![a-z])(train|val|test)(?:ing|val|id|idation)?(?![a-z])")
_MASK_FOLDER = re.compile(r"segmentation(s|class|object)|landmask", re.IGNORECASE)  # VOC, HRSC


@dataclass(frozen=True)
class ImageSet:
    """A split, as a list of names in the ImageSets folder of VOC, DIOR-R or HRSC2016."""

    file: Path
    root: Path
    names: frozenset[str]

    def select(self, scenes: Sequence[Scene], notes: Notes) -> list[Scene]:
        kept = [scene for scene in scenes if fold(scene.name) in self.names]
        if not kept:
            raise InputError(f"{self.file}: names no image in {self.root}. List a stem per line.")
        for name in sorted(self.names - {fold(scene.name) for scene in kept}):
            notes.add(f"{self.file} lists names that have no image and no labels", name)
        return kept


def read_image_set(path: Path) -> ImageSet | None:
    """Return the list that `path` is, if it lies in ImageSets."""
    folder = next((f for f in absolute(path).parents[:2] if f.name.lower() == "imagesets"), None)
    if folder is None or path.suffix.lower() != ".txt" or not path.is_file():
        return None
    whole = folder.parent / "FullDataSet"  # HRSC2016 has copies in Train and Test
    names = frozenset(fold(line) for _, line in content_lines(read_text(path)))
    return ImageSet(path, whole if whole.is_dir() else folder.parent, names)


def refuse_mixed_splits(path: Path, places: Iterable[Path], option: str = "") -> None:
    """Raise if the paths of `places`, from where they part, tell of several splits.

    Args:
        path: What the user gave.
        option: The option that would take one of the places instead.
    """
    given = {absolute(place): place for place in dict.fromkeys(places)}
    root = Path(os.path.commonpath(list(given) or [path]))
    splits: dict[str, Path] = {}
    for full, place in given.items():
        parts = full.relative_to(root).parts
        for depth, part in enumerate(parts, 1):
            if match := _SPLIT.search(part.lower()):
                splits.setdefault(match[1], [place, *place.parents][len(parts) - depth])
                break
    if len(splits) > 1:
        lists = sorted(root.glob("ImageSets/Main/*.txt")) or sorted(root.glob("ImageSets/*.txt"))
        lists = [file for file in lists if _SPLIT.fullmatch(file.stem)]
        raise _several_splits(path, lists or [f"{option}{place}" for place in splits.values()])


def only_split(path: Path, folders: Sequence[Path]) -> Path:
    if len(folders) > 1:
        raise _several_splits(path, folders)
    return folders[0]


def _several_splits(path: Path, choices: Sequence[object]) -> InputError:
    return InputError(
        f"{path}: holds several splits, which must not be mixed. "
        f"Give one of them: {' or '.join(map(str, choices))}."
    )


def area_files(path: Path, files: Sequence[Path]) -> list[Path]:
    """Return the files named as labeled areas, in a folder or for one label file."""
    if path.is_dir() or is_image(path):
        return list(filter(is_area_file, files))
    return [f for f in sorted(path.parent.iterdir()) if is_area_file(f, of=path)]


def labels_near(images: Path) -> Path | None:
    """Return the folder of labels that goes with a folder such as images/train."""
    parts = absolute(images).parts
    for name in ("labels", "labelTxt", "Annotations"):
        for depth in (len(parts) - 1, len(parts) - 2):
            folder = Path(*parts[:depth], name, *parts[depth + 1 :])
            if IMAGE_FOLDER.fullmatch(parts[depth]) and folder.is_dir():
                return folder
    return None


def without_masks(files: Sequence[Path]) -> list[Path]:
    """Return the images, but not the masks that some data sets keep under the same names."""
    return [f for f in files if is_image(f) and not _MASK_FOLDER.fullmatch(f.parent.name)]


def images_near(labels: Path) -> list[Path]:
    """Return the images that go with a label file, or with a folder that holds only labels."""
    folder = labels if labels.is_dir() else labels.parent
    if len(folder.parts) < 3 or ".." in folder.parts[-3:]:  # the search goes two folders up
        folder = absolute(folder)
    places = []
    if not labels.is_dir():
        if found := _images_in(folder, deep=False):
            return found + _in_image_folders(folder)
        split = labels.stem.rpartition("_")[2] or labels.stem  # instances_train2017.json
        places = [base / sub / split for base in (folder, folder.parent) for sub in ("images", "")]
    elif not LABEL_FOLDER.fullmatch(folder.name) and _holds_label_folder(folder):
        return []  # a data set of its own, whose neighbors' images are not its
    for depth, part in list(enumerate(folder.parts))[:-3:-1]:
        if LABEL_FOLDER.fullmatch(part):  # labels/train goes with images/train
            places.append(Path(*folder.parts[:depth], "images", *folder.parts[depth + 1 :]))
    for place in places:
        if place.is_dir() and (found := _images_in(place)):
            return found
    bases = [folder, folder.parent]
    if LABEL_FOLDER.fullmatch(folder.parent.name):  # Annotations/Oriented Bounding Boxes
        bases.append(folder.parent.parent)
    for base in bases:
        if found := _in_image_folders(base):
            return found
    return _images_in(folder.parent, deep=False) if LABEL_FOLDER.fullmatch(folder.name) else []


def _holds_label_folder(folder: Path) -> bool:
    return any(LABEL_FOLDER.fullmatch(child.name) for child in folder.iterdir())


def _in_image_folders(parent: Path) -> list[Path]:
    folders = [f for f in sorted(parent.iterdir()) if IMAGE_FOLDER.fullmatch(f.name) and f.is_dir()]
    return [image for folder in folders for image in _images_in(folder)]


def _images_in(folder: Path, *, deep: bool = True) -> list[Path]:
    return list(filter(is_image, list_files(folder) if deep else sorted(folder.iterdir())))

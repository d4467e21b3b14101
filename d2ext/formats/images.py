"""Finding images, naming them, and matching them to their labels."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import takewhile
from pathlib import Path, PurePath, PurePosixPath

from d2ext.errors import InputError
from d2ext.formats.text import some
from d2ext.raster.info import IMAGE_SUFFIXES, is_image
from d2ext.records import Scene

IMAGE_FOLDER = re.compile(r"(jpeg|all)?images([-_].*)?|imgs?", re.IGNORECASE)
LABEL_FOLDER = re.compile(r"labels?|labeltxt.*|annotations?|annfiles|voc|xmls?", re.IGNORECASE)

Site = tuple[str, ...]


def find_images(paths: Sequence[Path]) -> list[Scene]:
    """Return the given images, and those anywhere in the given folders, as unlabeled scenes."""
    images: dict[Path, Path] = {}
    for path in paths:
        found = [file for file in list_files(path) if is_image(file)]
        if not found:
            cause = "holds no images" if path.is_dir() else "is not an image"
            raise InputError(f"{path}: {cause}. Give {', '.join(IMAGE_SUFFIXES)} files.")
        images.update({absolute(file): file for file in found})
    names = unique_names(list(images))
    scenes = [Scene(name, image) for name, image in zip(names, images.values(), strict=True)]
    return sorted(scenes, key=lambda scene: scene.name)


def list_files(path: Path) -> list[Path]:
    """Return a file itself, or the files anywhere in a folder, without the hidden ones."""
    if not path.exists():
        raise InputError(f"{path}: no such file or folder. Check the path.")
    if not path.is_dir():
        return [path]
    files: list[Path] = []
    seen = set()
    for folder, folders, names in os.walk(path, onerror=_raise, followlinks=True):
        real = os.path.realpath(folder)
        if real in seen:  # a link back to a folder already listed
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        parent = Path(folder)
        files += [parent / name for name in sorted(names) if not name.startswith(".")]
    return files


def _raise(error: OSError) -> None:
    raise error


def absolute(path: Path) -> Path:
    """Return the full path without "..". Links stay, since the labels lie beside the link."""
    return Path(os.path.normpath(path.absolute()))


def unique_names(paths: Sequence[Path]) -> list[str]:
    """Name files by their stems, or where these repeat, by their paths from a common folder."""
    stems = Counter(fold(path.stem) for path in paths)
    repeated = {i: absolute(path) for i, path in enumerate(paths) if stems[fold(path.stem)] > 1}
    names = [path.stem for path in paths]
    if repeated:
        root = os.path.commonpath([path.parent for path in repeated.values()])
        bare = Counter(fold(str(path.with_suffix(""))) for path in repeated.values())
        for i, path in repeated.items():
            # Two files that differ only in their suffixes keep them.
            name = path if bare[fold(str(path.with_suffix("")))] > 1 else path.with_suffix("")
            names[i] = name.relative_to(root).as_posix()
    return names


def fold(name: str) -> str:
    """Return what is left of a file name after copying between Windows, macOS and Linux."""
    return unicodedata.normalize("NFC", name).casefold()


def stated_path(text: str) -> PurePosixPath:
    """Read a path that a label file states, which may have been written on Windows."""
    return PurePosixPath(text.strip().replace("\\", "/"))


class ImageIndex:
    """Images by stem. Labels can only ever lead to these files, whatever paths they state."""

    def __init__(self, images: Iterable[Path]) -> None:
        self.images = list(images)
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        self._by_site: dict[Site, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
        self._site = cache(_site)
        for image in self.images:
            self._by_stem[fold(image.stem)].append(image)
            self._by_site[self._site(image.parent)][fold(image.stem)].append(image)

    def find(self, wanted: Path, label_file: Path) -> Path | None:
        """Return the image with the stem of `wanted`; of several, the one with the closest path."""
        stem, site = fold(wanted.stem), self._site(wanted.parent)
        found = self._by_stem.get(stem, [])
        if site in self._by_site:  # where images lie with the labels, those elsewhere are namesakes
            below = (image for image in found if self._site(image.parent)[: len(site)] == site)
            found = self._by_site[site].get(stem) or list(below)
        if len(found) > 1:
            scores = [_likeness(image, wanted) for image in found]
            best = max(scores)
            found = [image for image, score in zip(found, scores, strict=True) if score == best]
        if len(found) > 1:
            raise InputError(
                f"{label_file}: fits several images ({some(found)}). "
                "Rename or remove all but one, or name their folder with --images."
            )
        return found[0] if found else None


def names_site(stated: str, image: Path) -> bool | None:
    """Tell whether a stated path ends in an image's own folder: None if it names no folder."""
    folders = _telling(part for part in stated_path(stated).parent.parts if part.strip("/."))
    return folders[-1:] == _site(image.parent)[-1:] if folders else None


def rightful_names(image: Path, stated: Iterable[str], label_file: Path) -> list[str]:
    """Of the stated paths that led to one image, return those that mean it, and no namesake."""

    def backward(path: PurePath) -> list[str]:
        return [fold(part) for part in reversed(path.parent.parts) if part.strip("/.")]

    def closeness(name: str) -> tuple[int, bool]:
        path = stated_path(name)
        pairs = zip(backward(path), backward(absolute(image)), strict=False)
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        return shared, fold(path.suffix) == fold(image.suffix)

    def agree(first: str, second: str) -> bool:
        paths = stated_path(first), stated_path(second)
        suffixes = {fold(path.suffix) for path in paths}.intersection(IMAGE_SUFFIXES)
        folders = zip(*map(backward, paths), strict=False)
        return len(suffixes) < 2 and all(a == b for a, b in folders)

    names = list(dict.fromkeys(stated))
    if len(names) == 1:
        return names
    names.sort(key=closeness, reverse=True)
    kept: list[str] = []
    for name in names:
        rival = next((other for other in kept if not agree(name, other)), None)
        if rival is None:
            kept.append(name)
        elif closeness(rival) == closeness(name):
            raise InputError(
                f"{label_file}: both {rival} and {name} lead to {image}. "
                "Put each image in a folder of the stated name, or correct the paths."
            )
    return kept


def _site(folder: Path) -> Site:
    """Return what a folder of images and the folder of their labels have in common."""
    return _telling(absolute(folder).parts)


def _telling(folders: Iterable[str]) -> Site:
    parts = map(fold, folders)
    return tuple(p for p in parts if not (IMAGE_FOLDER.fullmatch(p) or LABEL_FOLDER.fullmatch(p)))


def _likeness(image: Path, wanted: Path) -> tuple[int, bool, bool]:
    def folders(path: PurePath) -> Counter[str]:
        return Counter(map(fold, path.parent.parts))

    shared = (folders(image) & folders(wanted)).total()
    return shared, image.stem == wanted.stem, fold(image.suffix) == fold(wanted.suffix)

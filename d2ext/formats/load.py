"""Loading a data set from whatever a labeling tool wrote."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from d2ext.errors import InputError
from d2ext.formats import layout
from d2ext.formats.images import ImageIndex, find_images, list_files, unique_names
from d2ext.formats.source import Source
from d2ext.raster.info import is_image
from d2ext.records import Dataset, Scene


def load_dataset(
    path: Path,
    *,
    format: str | None = None,
    images: Path | None = None,
    class_field: str | None = None,
    layer: str | None = None,
    labeled_area: Path | None = None,
) -> Dataset:
    """Read a folder or file of labels, and find their images.

    Args:
        format: The label format, where the files leave a doubt.
        images: An image or a folder of them, where they do not lie with the labels.
        class_field: The column or attribute with the classes, in a table or a vector layer.
        layer: The layer with the objects, in a GeoPackage that has several.
        labeled_area: A vector file of polygons around the ground that was labeled.
    """
    path = Path(path)
    files = list_files(path)
    own = [file for file in files if is_image(file)]
    if images is not None:
        own = [scene.image for scene in find_images([images]) if scene.image]
    index = ImageIndex(own or layout.images_near(path))
    source = Source(index, class_field, layer, labeled_area)
    chosen, labels = layout.choose_labels(path, files, format, source)
    if not labels and not own:
        raise InputError(
            f"{path}: holds no images, and no labels in a known format. See docs/data.md, "
            "or name the format with --format to learn what is wrong."
        )
    if path.is_dir():
        by_file = chosen is not None and not chosen.per_image
        layout.refuse_mixed_splits(path, labels or files, by_file=by_file)
    scenes = list(chosen.read(labels, source)) if chosen else []
    _refuse_double_labels(scenes)
    # The other images around a single file may well belong to another split.
    if path.is_dir() or own:
        labeled = {scene.image for scene in scenes}
        scenes += [Scene("", image) for image in index.images if image not in labeled]
    used = {name for s in scenes if s.objects is not None for name in s.objects.names.tolist()}
    return Dataset(
        scenes=_named(scenes),
        classes=tuple(dict.fromkeys([*source.classes, *sorted(used)])),
        format=chosen.name if chosen else "images",
        notes=tuple(source.notes.sentences()),
    )


def _refuse_double_labels(scenes: Sequence[Scene]) -> None:
    first: dict[Path, Scene] = {}
    for scene in scenes:
        if scene.image and (other := first.setdefault(scene.image, scene)) is not scene:
            raise InputError(
                f"{scene.image}: has two sets of labels, in {other.label_file} and "
                f"{scene.label_file}. Give only the file or folder with the right one."
            )


def _named(scenes: Sequence[Scene]) -> tuple[Scene, ...]:
    names = unique_names([scene.image or Path(scene.name) for scene in scenes])
    named = [replace(scene, name=name) for scene, name in zip(scenes, names, strict=True)]
    return tuple(sorted(named, key=lambda scene: scene.name))

"""Polygons that say which ground of a mosaic was labeled."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import shapely

from d2ext.errors import InputError
from d2ext.formats import layers
from d2ext.formats.fields import plain
from d2ext.formats.source import Source
from d2ext.formats.text import some
from d2ext.records import Objects, Scene

_AREA_NAME = re.compile(r"labell?edareas?$")


def is_area_name(name: str) -> bool:
    return bool(_AREA_NAME.search(plain(name)))


def is_area_file(path: Path, *, of: Path | None = None) -> bool:
    """Tell a name like labeled_area.gpkg, or trees_labeled_area.gpkg if `of` is trees.shp."""
    if path.suffix.lower() not in layers.SUFFIXES or path.name.startswith("."):
        return False
    prefix, found = _AREA_NAME.subn("", plain(path.stem))
    return bool(found) and (of is None or prefix in ("", plain(of.stem)))


def _read_areas(path: Path, *, named_only: bool) -> list[layers.Layer]:
    """Read the layers named as areas, or else, unless `named_only`, the file's only layer."""
    names = layers.layer_names(path)
    chosen = list(filter(is_area_name, names))
    if not chosen and not named_only:
        if len(names) != 1:
            raise InputError(
                f"{path}: has the layers {some(names)}. Name one of them labeled_area."
            )
        chosen = names
    areas = [layers.read_layer(path, name) for name in chosen]
    for area in areas:
        if set(shapely.get_dimensions(area.geometries)) - {-1} != {2}:  # -1 is a missing shape
            raise InputError(
                f"{path}: the layer {area.name} must hold polygons, and nothing else. "
                "Draw them around the ground that was labeled."
            )
    return areas


def apply_areas(
    scenes: list[Scene], files: Sequence[Path], vector_labels: Sequence[Path], source: Source
) -> list[Scene]:
    """Make the rasters that an area touches labeled there, and the other rasters unlabeled.

    Args:
        files: Files of areas.
        vector_labels: Label files, which may have a layer of areas too.
    """
    areas = [area for file in files for area in _read_areas(file, named_only=False)]
    areas += [area for file in vector_labels for area in _read_areas(file, named_only=True)]
    if areas:
        return _restricted(scenes, areas, source)
    if vector_labels and any(scene.image for scene in scenes):
        source.notes.add(
            "Each raster with features counts as labeled all over. If only parts were, "
            "draw polygons around them and give these with --labeled-area"
        )
    return scenes


def _restricted(
    scenes: Sequence[Scene], areas: Sequence[layers.Layer], source: Source
) -> list[Scene]:
    rasters = layers.georeferenced(source)
    for area in areas:
        source.notes.add("Only the ground in these polygons counts as labeled", area.file)
    ground = {}
    for image, raster in rasters.items():
        parts = [shapely.make_valid(part) for area in areas for part in area.in_pixels(raster)[1]]
        frame = shapely.box(0, 0, raster.width, raster.height)
        # Repairing and clipping can leave lines and points, which a zero buffer removes.
        if (covered := shapely.union_all(parts).intersection(frame).buffer(0)).area > 0:
            ground[image] = covered
    if not ground:
        raise InputError(
            f"{areas[0].file}: the labeled area lies on none of the georeferenced images. "
            "Check its CRS, or give the GeoTIFF with --images."
        )
    result = []
    for scene in scenes:
        if scene.image in ground:
            scene = replace(
                scene, objects=scene.objects or Objects(), labeled_area=ground.pop(scene.image)
            )
        elif scene.image in rasters and scene.objects is not None:
            source.notes.add("These have no labeled area, so their labels are unused", scene.image)
            scene = replace(scene, objects=None)
        result.append(scene)
    for image in ground:
        source.notes.add(
            "These have a labeled area but no objects, and count as empty there", image
        )
    return result + [Scene("", image, Objects(), None, area) for image, area in ground.items()]

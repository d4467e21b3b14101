"""Points or polygons in a GeoPackage, Shapefile or GeoJSON, over GeoTIFFs, in any CRS."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import shapely

from d2ext.errors import InputError
from d2ext.formats import areas, fields, layers
from d2ext.formats.layers import Layer
from d2ext.formats.shapes import ObjectList, outline_of
from d2ext.formats.source import Format, Source
from d2ext.formats.text import counted, some
from d2ext.geometry.boxes import upright
from d2ext.raster.info import ImageInfo
from d2ext.records import Scene

# Pixels. Degrees are often saved to 7 decimals, a centimeter, which would turn an upright box.
_REPROJECTION_ERROR = 0.25


def place_layers(labels: Sequence[Layer], source: Source) -> Iterator[Scene]:
    """Yield a scene for each raster that features lie on."""
    rasters = layers.georeferenced(source)
    found: dict[Path, ObjectList] = {}
    for layer in labels:
        if rasters:
            _place(layer, rasters, found, source)
        else:
            source.notes.add("A layer cannot be placed without a georeferenced TIFF", layer.file)
    if not rasters:
        files = dict.fromkeys(layer.file for layer in labels)
        yield from (Scene(str(file), None, None, file) for file in files)
    for image, objects in found.items():
        yield Scene(str(image), image, objects.build(), objects.file)


def _place(
    layer: Layer, rasters: dict[Path, ImageInfo], found: dict[Path, ObjectList], source: Source
) -> None:
    if layer.crs is None:
        source.notes.add("These layers state no usable CRS, so the raster's is assumed", layer.file)
    names = _class_names(layer, source)
    owners = _owners(layer, source)
    difficult = layer.columns.get(fields.find_field(list(layer.columns), fields.DIFFICULT) or "")
    uses = np.zeros(len(layer.ids), int)
    for image, raster in rasters.items():
        for row, shape in zip(*layer.in_pixels(raster), strict=True):
            if owners[row] in rasters and owners[row] != image:
                continue
            uses[row] += 1
            objects = found.get(image) or found.setdefault(image, ObjectList(layer.file))
            hard = bool(difficult and fields.is_true(difficult[row]))
            for outline in _outlines(shape, snap=layer.is_reprojected(raster)):
                objects.add(names[row], outline, difficult=hard)
    _account_for(layer, uses, rasters, source)


def _class_names(layer: Layer, source: Source) -> list[str]:
    field = fields.class_field(list(layer.columns), layer.file, source)
    if field is None:
        return [layer.name] * len(layer.ids)
    rows = zip(layer.columns[field], layer.ids, layer.geometries, strict=True)
    return [
        "" if shape is None else fields.class_name(value, field, f"{layer.file}, feature {number}")
        for value, number, shape in rows
    ]


def _owners(layer: Layer, source: Source) -> list[Path | None]:
    """Return the image that each feature was drawn on, if a field or the file's name says."""
    namesake = source.image_beside(layer.file)
    field = fields.find_field(list(layer.columns), fields.IMAGE)
    if field is None:
        return [namesake] * len(layer.ids)
    stated = list(map(fields.text_of, layer.columns[field]))
    images = {name: source.scene_named(name, layer.file).image for name in set(stated)}
    return [images[name] or namesake for name in stated]


def _outlines(shape: shapely.Geometry, *, snap: bool) -> list[list[float]]:
    """Return the objects in a feature: each of several points, but all polygons as one."""
    if isinstance(shape, shapely.MultiPoint):
        return shapely.get_coordinates(shape).tolist()
    outline = outline_of(shape)
    if snap and len(outline) == 10:
        corners = np.reshape(outline[:8], (4, 2))
        box = upright(corners)
        if np.abs(box[:, None] - corners).max(axis=2).min(axis=1).max() <= _REPROJECTION_ERROR:
            outline = box.ravel().tolist()
    return [outline]


def _account_for(
    layer: Layer, uses: np.ndarray, rasters: dict[Path, ImageInfo], source: Source
) -> None:
    """Tell the user about the features that did not become exactly one object."""
    shapeless = shapely.is_missing(layer.geometries)
    if not uses.any() and not shapeless.all():
        raise InputError(
            f"{layer.file}: none of its features lies on {some(rasters)}. "
            "Check the layer's CRS, or give its GeoTIFF with --images."
        )
    for rows, remark in (
        (shapeless, "left out for having no shape"),
        (~shapeless & (uses == 0), "left out for lying on no raster"),
        (uses > 1, "used on several overlapping rasters; an image_path field ties each to one"),
    ):
        if rows.any():
            count, ids = counted(int(rows.sum()), "feature"), some(layer.ids[rows])
            source.notes.add(f"{layer.file}: {count} (id {ids}) {remark}")


def _object_layers(file: Path, source: Source) -> list[str]:
    names = layers.layer_names(file)
    if source.layer is not None:
        if source.layer not in names:
            raise InputError(
                f"{file}: has no layer {source.layer!r}. Give --layer one of: {', '.join(names)}."
            )
        return [source.layer]
    names = [name for name in names if not areas.is_area_name(name)]
    if len(names) > 1:
        raise InputError(f"{file}: has the layers {', '.join(names)}. Choose one with --layer.")
    return names


def _read(files: Sequence[Path], source: Source) -> Iterator[Scene]:
    names = [(file, name) for file in files for name in _object_layers(file, source)]
    return place_layers([layers.read_layer(*name) for name in names], source)


FORMAT = Format("vector", layers.SUFFIXES, layers.is_vector_file, _read, on_map=True)

"""A GeoPackage from `d2ext predict`, after someone has reviewed it.

Accepted detections are labels and rejected ones are background. Only the ground under them counts
as labeled, since the model may have missed objects anywhere else.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray
from rasterio.transform import Affine

from d2ext.errors import InputError
from d2ext.formats import areas, fields, layers
from d2ext.formats.images import list_files
from d2ext.formats.layers import Layer
from d2ext.formats.shapes import ObjectList, outline_of
from d2ext.formats.source import Format, Source
from d2ext.formats.text import counted, some
from d2ext.raster.info import describe, is_image
from d2ext.records import Scene

DETECTIONS = "detections"
FIELD = "review"
UNREVIEWED, ACCEPTED, REJECTED = "unreviewed", "accepted", "rejected"
IMAGES_KEY = "D2EXT_IMAGES"
"""A layer's metadata item: JSON, from each `source` to its path, relative to the file."""

_FIELDS = {FIELD, "class", "score", "source"}


class _Review:
    """A layer of detections, and the verdict on each."""

    def __init__(self, layer: Layer) -> None:
        self.layer = layer
        self.sources = np.array(list(map(fields.text_of, layer.columns["source"])), object)
        self.verdicts = self._verdicts()

    def _verdicts(self) -> NDArray[np.object_]:
        verdicts, layer = [], self.layer
        rows = zip(layer.ids, layer.columns[FIELD], layer.columns["score"], strict=True)
        for number, value, score in rows:
            # A feature without a score was drawn by the reviewer.
            default = UNREVIEWED if fields.text_of(score) else ACCEPTED
            verdict = fields.text_of(value).casefold() or default
            if verdict not in (UNREVIEWED, ACCEPTED, REJECTED):
                raise InputError(
                    f"{layer.file}, feature {number} of {layer.name}: its {FIELD} is {value!r}. "
                    f"Write {ACCEPTED}, {REJECTED} or {UNREVIEWED}."
                )
            verdicts.append(verdict)
        return np.array(verdicts, object)


def _reviewable_layers(file: Path) -> dict[str, dict[str, str]]:
    """Return the metadata of each layer that has the fields of detections."""
    import pyogrio  # slow to load

    infos = {name: pyogrio.read_info(file.absolute(), name) for name in layers.layer_names(file)}
    return {
        name: info["layer_metadata"] or {}
        for name, info in infos.items()
        if _FIELDS.issubset(info["fields"])
    }


def _recognizes(file: Path) -> bool:
    return layers.is_vector_file(file) and bool(_reviewable_layers(file))


def _read(files: Sequence[Path], source: Source) -> list[Scene]:
    area_files = list_files(source.labeled_area) if source.labeled_area else []
    given = [area for file in area_files for area in areas.read_areas(file, named_only=False)]
    scenes = [scene for file in files for scene in _read_file(file, given, source)]
    if not scenes:
        raise InputError(
            f"{some(files)}: nothing in it has been reviewed. Set the {FIELD} field of some "
            f"detections to {ACCEPTED} or {REJECTED}, and save the layer."
        )
    images = [describe(scene.image) for scene in scenes if scene.image]
    for area in given:
        if not any(info.transform and len(area.in_pixels(info)[0]) for info in images):
            source.notes.add("These areas lie on no georeferenced image of the review", area.file)
    return scenes


def _read_file(file: Path, given: Sequence[Layer], source: Source) -> Iterator[Scene]:
    metadata = _reviewable_layers(file)
    reviews = [_Review(layers.read_layer(file, name)) for name in metadata]
    checked = [
        layers.read_layer(file, n) for n in layers.layer_names(file) if areas.is_area_name(n)
    ]
    checked += given
    paths = dict.fromkeys((name for review in reviews for name in review.sources if name), "")
    for items in metadata.values():
        paths |= _stored_paths(items, file)
    needed = {name for r in reviews for name in r.sources[r.verdicts != UNREVIEWED]}
    indexed = {image.resolve(): image for image in source.images.images}
    for name, stored in paths.items():
        if not (name in needed or "" in needed or checked):
            continue
        # The stored path goes first, since an image near the file may be a namesake.
        place = (file.parent / stored).resolve()
        image = indexed.get(place, place) if is_image(place) and place.is_file() else None
        if image := image or source.scene_named(name, file).image:
            if scene := _scene(image, name, reviews, checked, only_image=len(paths) == 1):
                yield scene
        elif name in needed:
            raise InputError(f"{file}: its image {name} was not found. Give it with --images.")
        else:
            source.notes.add("These images of a review were not found", name)
    if left := sum(int((review.verdicts == UNREVIEWED).sum()) for review in reviews):
        source.notes.add(f"{file}: the ground of {counted(left, 'unreviewed box')} stays unlabeled")


def _stored_paths(metadata: dict[str, str], file: Path) -> dict[str, str]:
    try:
        return {
            name: str(path) for name, path in json.loads(metadata.get(IMAGES_KEY, "{}")).items()
        }
    except (AttributeError, ValueError) as error:
        raise InputError(
            f"{file}: its {IMAGES_KEY} metadata is damaged. Export the layer without metadata."
        ) from error


def _scene(
    image: Path,
    name: str,
    reviews: Sequence[_Review],
    checked: Sequence[Layer],
    *,
    only_image: bool,
) -> Scene | None:
    """Return an image with its accepted objects, unless none of its ground was reviewed."""
    info, file = describe(image), reviews[0].layer.file
    has_place = info.transform is not None or only_image
    info = replace(info, transform=info.transform or Affine.identity())
    objects = ObjectList(file)
    ground: dict[str, list[shapely.Geometry]] = defaultdict(list)
    for review in reviews:
        layer = review.layer
        for row, shape in zip(*layer.in_pixels(info), strict=True):
            where, stated = f"{file}, feature {layer.ids[row]} of {layer.name}", review.sources[row]
            if not (stated or has_place):
                raise InputError(f"{where}: does not say which image it is on. Fill in its source.")
            # Where mosaics overlap, an object is listed once, but is background in neither.
            verdict = review.verdicts[row] if stated in (name, "") else UNREVIEWED
            if verdict == ACCEPTED:
                label = fields.class_name(layer.columns["class"][row], "class", where)
                objects.add(label, outline_of(shape))
            if stated == name or has_place:
                ground[verdict].append(shape)
    if has_place:
        ground[REJECTED] += [shape for area in checked for shape in area.in_pixels(info)[1]]
    accepted, rejected, doubtful = (
        shapely.union_all(shapely.make_valid(np.array(ground[verdict], object)))
        for verdict in (ACCEPTED, REJECTED, UNREVIEWED)
    )
    # Repairing and clipping can leave lines and points, which a zero buffer removes.
    area = rejected.buffer(0).difference(doubtful.buffer(0)).union(accepted.buffer(0))
    area = area.intersection(shapely.box(0, 0, info.width, info.height)).buffer(0)
    return Scene(str(image), image, objects.build(), file, area) if area.area else None


FORMAT = Format("review", (".gpkg",), _recognizes, _read)

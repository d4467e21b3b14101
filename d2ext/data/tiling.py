"""Cutting scenes into overlapping tiles, with their labels.

Planning (`plan_tiles`) reads only headers and labels. Writing (`write_images`) decides from the
pixels alone which tiles to keep, so that choice cannot reveal labels that a split hides later.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from itertools import groupby
from pathlib import Path
from threading import Lock

import cv2
import numpy as np
import rasterio
import rasterio.features
import shapely
from rasterio.transform import Affine
from tqdm import tqdm

from d2ext.atomic import atomic_output
from d2ext.errors import InputError
from d2ext.formats.images import list_files
from d2ext.formats.manifest import MANIFEST, foreign_files, write_manifest
from d2ext.formats.text import counted, some
from d2ext.formats.write import refuse_existing, safe_stems, write_dataset
from d2ext.geometry.boxes import Floats, envelopes_to_polygons, polygons_to_envelopes, signed_areas
from d2ext.geometry.iou import Indices, intersection_areas, nearby_pairs
from d2ext.raster.info import ImageInfo, describe
from d2ext.raster.reader import Pixels, open_raster
from d2ext.raster.windows import Window, plan_windows
from d2ext.records import Dataset, Kind, Objects, Origin, Scene

_ROUNDING = 1e-6
_MAX_OPEN_SCENES = 4  # a PNG scene is decoded whole, and can take gigabytes
# GDAL would fill 5% of the memory. This holds one row of tiles of a TIFF 120,000 px wide.
_GDAL_CACHE_BYTES = 384 * 2**20
_ONE_STRIPED_SCENE = Lock()  # several would push each other's rows out of that cache
_PNG_STORED = (cv2.IMWRITE_PNG_COMPRESSION, 0, cv2.IMWRITE_PNG_FILTER, cv2.IMWRITE_PNG_FILTER_NONE)


@dataclass(frozen=True)
class TileRules:
    """How to cut. The defaults are those of the DOTA protocol.

    Attributes:
        scales: The scene is resized by each factor and cut again.
        min_inside: The share of an object that a tile must hold to keep it. It is kept unclipped,
            since clipping changes a box's angle, and marked difficult if the tile cuts it.
        clip: Clip upright boxes to the tile instead, as if they had been drawn on it.
        min_entropy: Tiles with less `entropy` are left out.
        keep_blank: Keep the tiles that are all black, which is how missing data is read.
    """

    size: int = 1024
    overlap: int = 200
    scales: tuple[float, ...] = (1.0,)
    min_inside: float = 0.7
    clip: bool = False
    min_entropy: float = 0.0
    keep_blank: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.overlap < self.size:
            raise InputError(
                f"Tiles of {self.size} px cannot overlap by {self.overlap} px. "
                "Choose an overlap of 0 or more that is less than the size."
            )
        if not self.scales or not all(0 < scale <= 16 for scale in self.scales):
            raise InputError(f"Scales must be above 0 and at most 16, not {self.scales}.")
        if not 0 < self.min_inside <= 1:
            raise InputError(f"The share inside must be in (0, 1], not {self.min_inside}.")
        if not 0 <= self.min_entropy <= 8:
            raise InputError(f"The entropy must be from 0 to 8 bits, not {self.min_entropy}.")

    def keeps(self, pixels: Pixels) -> bool:
        if not (self.keep_blank or pixels[0].any() or pixels.any()):
            return False
        return not self.min_entropy or entropy(pixels) >= self.min_entropy


@dataclass(frozen=True, eq=False)
class Tile:
    """A planned tile.

    Attributes:
        window: In the pixels of the source, resized by `scale`.
        objects: In the tile's pixels. None if the tile is unlabeled.
        rows: Which of the source's objects these are.
        labeled_area: In the tile's pixels, if only a part was labeled.
    """

    file_name: str
    source: Scene
    scale: float
    window: Window
    objects: Objects | None = None
    rows: Indices | None = None
    labeled_area: shapely.Geometry | None = None

    @property
    def name(self) -> str:
        return self.file_name.rpartition(".")[0]

    @property
    def origin(self) -> Origin:
        """Where the tile lies in the whole scene, even if its source is a tile already."""
        outer = self.source.origin or Origin(self.source.name, 0, 0)
        return Origin(
            outer.scene,
            round(outer.x * self.scale) + self.window.x,
            round(outer.y * self.scale) + self.window.y,
            outer.scale * self.scale,
        )

    def scene_in(self, folder: Path) -> Scene:
        """Return the tile as `write_images` puts it into `folder`."""
        image = folder / "images" / self.file_name
        return Scene(self.name, image, self.objects, origin=self.origin)


def tile_dataset(
    dataset: Dataset,
    out: Path,
    rules: TileRules,
    *,
    to: str = "dota",
    compress: bool = False,
    workers: int | None = None,
    overwrite: bool = False,
) -> Dataset:
    """Write a folder of tiles, which appears whole or not at all, and return what it holds.

    Args:
        to: The label format, as for `write_dataset`.
        overwrite: Replace `out` if it is an earlier folder of tiles, and holds nothing else.
    """
    _check_output(dataset, out, overwrite)
    planned = plan_tiles(dataset.scenes, rules)
    with atomic_output(out.resolve()) as draft:
        tiles = write_images(planned, draft, rules, compress=compress, workers=workers)
        if not tiles:
            raise InputError(
                f"{some(scene.image for scene in dataset.scenes)}: every tile is blank or has too "
                "little entropy. Lower --min-entropy, or add --keep-blank."
            )
        notes = list(_omissions(dataset.scenes, planned, tiles))
        if labeled := [tile.scene_in(draft) for tile in tiles if tile.objects is not None]:
            labels = draft / ".labels"  # the writer wants a folder of its own
            notes += write_dataset(
                replace(dataset, scenes=tuple(labeled)), labels, to, copy_images=False
            )
            written = [draft / file.relative_to(labels) for file in list_files(labels)]
            for path in list(labels.iterdir()):
                path.replace(draft / path.name)
            labels.rmdir()
            origins = {tile.name: tile.origin for tile in tiles}
            write_manifest(
                draft, origins, asdict(rules), (f for f in written if f.name != MANIFEST)
            )
        if overwrite and (out / MANIFEST).is_file():
            # This goes with the scratch folder, once the new tiles are in place.
            out.resolve().rename(draft.with_name(f"{draft.name}.old"))
    scenes = sorted((tile.scene_in(out) for tile in tiles), key=lambda scene: scene.name)
    return Dataset(tuple(scenes), dataset.classes, to, tuple(notes))


def entropy(pixels: Pixels) -> float:
    """Return the entropy of the 256-bin gray histogram, from 0 to 8 bits."""
    gray = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    counts = cv2.calcHist([gray], [0], None, [256], [0, 256]).astype(np.float64)
    shares = counts[counts > 0] / gray.size
    return float(-(shares * np.log2(shares)).sum())


def plan_tiles(scenes: Sequence[Scene], rules: TileRules) -> list[Tile]:
    """Return the tiles of the scenes, row by row, each with its labels."""
    tiles = []
    for scene, stem in zip(scenes, safe_stems(scenes), strict=True):
        if scene.image is None:
            raise InputError(
                f"{scene.label_file or scene.name}: has no image to cut. "
                "Add the image, or remove its labels."
            )
        info = describe(scene.image)
        suffix = ".tif" if info.transform else ".png"
        for scale in dict.fromkeys(rules.scales):
            width, height = (max(round(side * scale), 1) for side in (info.width, info.height))
            bare = [
                Tile(f"{stem}__{scale:g}__{window.x}___{window.y}{suffix}", scene, scale, window)
                for window in plan_windows(width, height, rules.size, rules.overlap)
            ]
            if scene.objects is None:
                tiles += bare
            else:
                objects = scene.objects.moved(scale=scale)
                tiles += _with_labels(bare, objects, (width, height), rules)
    return tiles


def write_images(
    tiles: Sequence[Tile],
    folder: Path,
    rules: TileRules,
    *,
    compress: bool = False,
    workers: int | None = None,
) -> list[Tile]:
    """Write the tiles that pass the filters to `folder`/images, with a manifest, and return them.

    Each scene is read in order by one thread, while the others encode its tiles. The codecs
    release the interpreter lock, so this is parallel without copying pixels between processes.
    """
    workers = max(workers or _usable_cores(), 1)
    (folder / "images").mkdir(parents=True, exist_ok=True)
    readers = ThreadPoolExecutor(min(workers, _MAX_OPEN_SCENES))
    writers = ThreadPoolExecutor(workers)
    progress = tqdm(total=len(tiles), desc="Tiling", unit="tile", disable=None, leave=False)

    def write(tile: Tile, pixels: Pixels, info: ImageInfo) -> bool:
        keep = rules.keeps(pixels)
        if keep:
            _write_image(folder / "images" / tile.file_name, tile, pixels, info, compress)
        progress.update()
        return keep

    def cut(batch: list[Tile]) -> list[Tile]:
        verdicts = _read_and_submit(batch, lambda *job: writers.submit(write, *job), workers)
        return [tile for tile, keep in zip(batch, verdicts, strict=True) if keep]

    batches = [list(batch) for _, batch in groupby(tiles, lambda t: (t.source, t.scale))]
    with progress, rasterio.Env(GDAL_CACHEMAX=_GDAL_CACHE_BYTES):
        try:
            kept = [tile for batch in readers.map(cut, batches) for tile in batch]
        finally:
            # After an error or Ctrl-C, readers stop at the first tile that the writers refuse.
            writers.shutdown(cancel_futures=True)
            readers.shutdown(cancel_futures=True)
    write_manifest(folder, {tile.name: tile.origin for tile in kept}, asdict(rules))
    return kept


def _check_output(dataset: Dataset, out: Path, overwrite: bool) -> None:
    if not (out / MANIFEST).is_file():
        refuse_existing(out)
    elif not overwrite:
        raise InputError(f"{out}: already holds tiles. Add --overwrite, or give a new folder.")
    else:
        folders = {f.parent for s in dataset.scenes for f in (s.image, s.label_file) if f}
        if any(folder.resolve().is_relative_to(out.resolve()) for folder in folders):
            raise InputError(f"{out}: holds some of the input. Give a folder outside the data.")
        if foreign := foreign_files(out):
            raise InputError(
                f"{out}: holds files that were added or changed after tiling ({some(foreign)}). "
                "Move them away, or give a new folder."
            )


def _omissions(
    scenes: Sequence[Scene], planned: Sequence[Tile], kept: Sequence[Tile]
) -> Iterator[str]:
    if left_out := len(planned) - len(kept):
        yield f"Left out as blank or low in entropy: {counted(left_out, 'tile')}."
    never_planned = _objects_not_in(planned, scenes)
    if never_planned:
        yield (
            f"No tile holds enough of {_tally(never_planned)}. Raise --overlap, "
            "add a smaller factor to --scales, or lower --min-inside."
        )
    if filtered := _objects_not_in(kept, scenes) - never_planned:
        yield f"The tiles that were left out took with them {_tally(filtered)}."


def _objects_not_in(tiles: Sequence[Tile], scenes: Sequence[Scene]) -> Counter[str]:
    """Count by class the objects of the scenes that are in none of the tiles."""
    absent = {scene: np.ones(len(scene.objects), bool) for scene in scenes if scene.objects}
    for tile in tiles:
        if tile.objects:
            absent[tile.source][tile.rows] = False
    return Counter(
        name for s, rows in absent.items() if s.objects for name in s.objects.names[rows].tolist()
    )


def _tally(classes: Counter[str]) -> str:
    parts = some(f"{count:,} {name}" for name, count in classes.most_common())
    return f"{counted(classes.total(), 'object')} ({parts})"


def _with_labels(
    tiles: list[Tile], objects: Objects, size: tuple[int, int], rules: TileRules
) -> Iterator[Tile]:
    frames = np.array([tile.window for tile in tiles], float)
    frames[:, 2:] += frames[:, :2]
    where, rows = nearby_pairs(frames, polygons_to_envelopes(objects.polygons))
    shares = _shares_inside(objects.polygons[rows], frames[where], size)
    order = np.lexsort((rows, where))
    order = order[shares[order] >= rules.min_inside - _ROUNDING]
    starts = np.searchsorted(where[order], np.arange(1, len(tiles)))
    areas: Iterable[shapely.Geometry | None] = [None] * len(tiles)
    if (whole := tiles[0].source.labeled_area) is not None:
        scaled = shapely.transform(whole, lambda xy: xy * tiles[0].scale)
        areas = _clipped(shapely.make_valid(scaled), frames)
    for tile, pairs, area in zip(tiles, np.split(order, starts), areas, strict=True):
        inside = objects[rows[pairs]].moved(shift=(-tile.window.x, -tile.window.y))
        clip = (inside.kinds == Kind.HBOX) & rules.clip
        clipped = inside.polygons.clip(0, (tile.window.width, tile.window.height))
        inside = replace(
            inside,
            polygons=np.where(clip[:, None, None], clipped, inside.polygons),
            difficult=inside.difficult | (~clip & (shares[pairs] < 1 - _ROUNDING)),
        )
        yield _within_labeled_area(replace(tile, objects=inside, rows=rows[pairs]), area)


def _shares_inside(polygons: Floats, frames: Floats, size: tuple[int, int]) -> Floats:
    """Return how much of each polygon is in its (N, 4) frame. Parts off the scene do not count."""
    envelopes = polygons_to_envelopes(polygons)
    whole = ((envelopes[:, :2] >= frames[:, :2]) & (envelopes[:, 2:] <= frames[:, 2:])).all(axis=1)
    shares = whole.astype(float)
    cut = ~whole & (np.abs(signed_areas(polygons)) > _ROUNDING)
    if cut.any():
        scene = np.broadcast_to(np.array([0.0, 0.0, *size]), frames[cut].shape)
        in_frame, in_scene = (
            intersection_areas(polygons[cut], envelopes_to_polygons(each))
            for each in (frames[cut], scene)
        )
        shares[cut] = in_frame / np.maximum(in_scene, _ROUNDING)
    return shares


def _clipped(area: shapely.Geometry, frames: Floats) -> Iterator[shapely.Geometry]:
    """Yield an area's part in each (N, 4) frame. Halving spares cutting all of it N times."""
    area = area.intersection(shapely.box(*frames[:, :2].min(axis=0), *frames[:, 2:].max(axis=0)))
    if not isinstance(area, shapely.Polygon | shapely.MultiPolygon):
        area = area.buffer(0)  # removes the lines and points that clipping left
    if len(frames) == 1:
        yield area
    else:
        for half in np.array_split(frames, 2):
            yield from _clipped(area, half)


def _within_labeled_area(tile: Tile, area: shapely.Geometry | None) -> Tile:
    """Make sure that ground nobody labeled cannot pass for background."""
    if area is None:
        return tile
    x, y, width, height = tile.window
    area = shapely.make_valid(shapely.transform(area, lambda xy: xy - (x, y)))
    covered = area.area / (width * height)
    if covered > 1 - _ROUNDING:
        return tile
    if tile.objects:
        outlines = shapely.convex_hull(shapely.multipoints(tile.objects.polygons))
        return replace(tile, labeled_area=shapely.union_all([area, *outlines]))
    if covered < 0.5:
        return replace(tile, objects=None, rows=None)
    return replace(tile, labeled_area=area)


def _read_and_submit(
    tiles: list[Tile], submit: Callable[[Tile, Pixels, ImageInfo], Future[bool]], in_flight: int
) -> list[bool]:
    image = tiles[0].source.image
    assert image is not None
    info = describe(image)
    jobs: list[Future[bool]] = []
    with (
        open_raster(image, tiles[0].scale) as raster,
        _ONE_STRIPED_SCENE if raster.striped else nullcontext(),
    ):
        for tile in tiles:
            jobs.append(submit(tile, raster.read(tile.window), info))
            if len(jobs) > in_flight:
                jobs[-in_flight - 1].result()  # or the pixels of a whole mosaic would pile up
    return [job.result() for job in jobs]


def _write_image(path: Path, tile: Tile, pixels: Pixels, info: ImageInfo, compress: bool) -> None:
    height, width, _ = pixels.shape
    if tile.labeled_area is not None:
        # Label files cannot describe an area, so the unlabeled rest becomes missing data.
        labeled = rasterio.features.rasterize([tile.labeled_area], (height, width), dtype="uint8")
        pixels = pixels * labeled[..., None]
    if info.transform is None:
        options = () if compress else _PNG_STORED
        path.write_bytes(cv2.imencode(".png", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR), options)[1])
        return
    offset = Affine.scale(1 / tile.scale) * Affine.translation(tile.window.x, tile.window.y)
    with rasterio.MemoryFile() as memory:
        with memory.open(
            driver="GTiff",
            width=width,
            height=height,
            count=3,
            dtype="uint8",
            photometric="RGB",
            crs=info.crs,
            transform=info.transform * offset,
            **({"compress": "deflate", "predictor": 2, "zlevel": 1} if compress else {}),
        ) as tiff:
            tiff.write(pixels.transpose(2, 0, 1))
        # GDAL only logs a full disk, where Python raises.
        path.write_bytes(memory.getbuffer())


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

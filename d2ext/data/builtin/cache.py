"""Work on pixels that is done once and kept beside the data. Labels are never kept."""

import hashlib
import json
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from filelock import FileLock

from d2ext.atomic import atomic_output
from d2ext.data.tile_images import write_images
from d2ext.data.tile_plan import TileRules, entropy, plan_tiles
from d2ext.errors import InputError
from d2ext.formats.manifest import read_manifest
from d2ext.formats.text import counted
from d2ext.raster.reader import open_raster
from d2ext.records import Scene

CACHE = ".d2ext_cache"
"""Hidden, so that a search for images in the data's folder does not find the tiles."""

logger = logging.getLogger(__name__)


def cached_tiles(scenes: Sequence[Scene], rules: TileRules, folder: Path, name: str) -> list[Scene]:
    """Return the tiles of the scenes, cutting their images into `folder`'s cache the first time."""
    tiles = plan_tiles(scenes, rules)
    place = folder / CACHE / f"{name}-{_fingerprint(scenes, repr(rules))}"

    def cut(draft: Path) -> None:
        logger.info("Cutting %s into %s, once.", counted(len(scenes), "image"), place)
        write_images(tiles, draft, rules, compress=True)

    _build_once(place, cut)
    kept = read_manifest(place)
    return [tile.scene_in(place) for tile in tiles if tile.name in kept]


def cached_entropies(scenes: Sequence[Scene], folder: Path, name: str) -> list[float]:
    """Return the entropy of each scene's image, decoding them only the first time."""
    place = folder / CACHE / f"{name}-{_fingerprint(scenes, 'entropy')}.json"

    def measure(draft: Path) -> None:
        logger.info("Measuring the entropy of %s, once.", counted(len(scenes), "tile"))
        values = []
        for image in _images(scenes):
            with open_raster(image) as raster:
                values.append(entropy(raster.read()))
        draft.write_text(json.dumps(values))

    _build_once(place, measure)
    return json.loads(place.read_text())


def _images(scenes: Sequence[Scene]) -> list[Path]:
    return [scene.image for scene in scenes if scene.image]


def _fingerprint(scenes: Sequence[Scene], settings: str) -> str:
    # Times are left out, so that the cache survives a copy to another machine.
    sizes = [image.stat().st_size for image in _images(scenes)]
    text = json.dumps([settings, [scene.name for scene in scenes], sizes])
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _build_once(path: Path, build: Callable[[Path], None]) -> None:
    """Of several processes that start together, one builds and the others wait."""
    if path.exists():
        return
    try:
        path.parent.mkdir(exist_ok=True)
        with FileLock(f"{path}.lock"):
            if not path.exists():
                with atomic_output(path) as draft:
                    build(draft)
    except OSError as error:
        raise InputError(
            f"{path.parent}: cannot write this cache ({error.strerror}). Free some space, or "
            "make a writable folder of links to the data, and point DETECTRON2_DATASETS at it."
        ) from error

"""The manifest of a folder of tiles, which says where each tile was cut."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any

from d2ext.errors import InputError
from d2ext.records import Origin, Scene

MANIFEST = "tiles.manifest"
"""JSON, under a suffix that no search for label files takes for COCO."""

_VERSION = 1


def write_manifest(
    folder: Path, origins: Mapping[str, Origin], settings: Mapping[str, Any]
) -> None:
    """Record the origin of each tile, by its file's stem, and the settings that it was cut with."""
    tiles = {stem: asdict(origin) for stem, origin in origins.items()}
    text = json.dumps({"version": _VERSION, "settings": settings, "tiles": tiles}, indent=1)
    (folder / MANIFEST).write_text(text + "\n", encoding="utf-8")


def read_manifest(folder: Path) -> dict[str, Origin]:
    """Return the origins of a folder's tiles by stem: none if it has no manifest."""
    path = folder / MANIFEST
    if not path.is_file():
        return {}
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
        if content["version"] != _VERSION:
            raise InputError(f"{path}: has format version {content['version']}. Upgrade d2ext.")
        return {stem: Origin(**origin) for stem, origin in content["tiles"].items()}
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path}: is damaged ({error}). Run `d2ext tile` again.") from error


def attach_origins(scenes: Sequence[Scene]) -> list[Scene]:
    """Give each tile its origin, from a manifest beside the folder that its image is in."""
    origins_in = cache(lambda folder: read_manifest(folder.resolve().parent))

    def attach(scene: Scene) -> Scene:
        file = scene.image or scene.label_file
        origin = origins_in(file.parent).get(file.stem) if file else None
        return replace(scene, origin=origin) if origin else scene

    return [attach(scene) for scene in scenes]

"""Loading data that is named either by a path or by its name in Detectron2's catalog."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from d2ext.errors import InputError
from d2ext.formats import load_dataset
from d2ext.formats.manifest import attach_origins
from d2ext.records import Dataset


def load_source(source: str | Path, **options: Any) -> Dataset:
    """Load a folder or file of labels, with `load_dataset`'s options, or a registered data set."""
    path = Path(source)
    if path.exists():
        dataset = load_dataset(path, **options)
        return replace(dataset, scenes=tuple(attach_origins(dataset.scenes)))
    if str(source) != path.name:
        raise InputError(f"{source}: no such file or folder. Check the path.")
    if options:
        flags = " and ".join(f"--{name.replace('_', '-')}" for name in options)
        raise InputError(
            f"{source}: no such file or folder. Check the path, or if it names a registered "
            f"data set, leave out {flags}."
        )
    try:
        from d2ext.data.catalog import load_registered
    except ModuleNotFoundError as error:
        raise InputError(
            f"{source}: no such file or folder. Check the path, or if it names a registered "
            f"data set, install {error.name}."
        ) from error
    return load_registered(str(source))

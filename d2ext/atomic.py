"""Output that appears whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomic_output(path: Path) -> Iterator[Path]:
    """Yield a scratch path for a file or folder, and move it to `path` if the block succeeds.

    The scratch path has the same name as `path`, since libraries choose formats and layer names
    by it. A file replaces an older one; a folder can only take the place of an empty one.
    """
    path = path.absolute()
    # A fixed name lets the next attempt clear what a killed one left.
    scratch = path.with_name(f".{path.name}.partial")
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    draft = scratch / path.name
    try:
        yield draft
        if draft.is_file():
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)

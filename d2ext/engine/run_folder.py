"""The output folder of a run."""

import shutil
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig

from d2ext.config import plain, target_of
from d2ext.engine import checkpoint
from d2ext.errors import InputError

MODEL = "model"
_RESULTS = (MODEL, checkpoint.LAST_CHECKPOINT, checkpoint.PATTERN)
_LOGS = ("metrics.json", "events.out.tfevents.*", "config.yaml", "report.html")
_SIGNATURE = "# The settings of a d2ext run."


def has_checkpoint(folder: Path) -> bool:
    return any(folder.glob(checkpoint.PATTERN))


def check_unused(folder: Path) -> None:
    """Refuse a folder in which a new run would replace results, or files that are not ours."""
    config = folder / "config.yaml"
    ours = config.is_file() and config.read_bytes().startswith(_SIGNATURE.encode())
    if taken := [path for name in _RESULTS + _LOGS * (not ours) for path in folder.glob(name)]:
        what = (
            "an earlier run, which --resume continues" if has_checkpoint(folder) else taken[0].name
        )
        raise InputError(
            f"{folder}: already holds {what}. Choose another --output, or replace it with "
            "--overwrite."
        )


def clear(folder: Path, *, results: bool) -> None:
    """Remove an earlier run's logs and, if asked, its results. Other files stay."""
    for pattern in _LOGS + _RESULTS * results:
        for path in folder.glob(pattern):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def write_config(folder: Path, config: DictConfig) -> None:
    """Record the config for people to read, with all that was fitted to the data."""
    folder.mkdir(parents=True, exist_ok=True)
    text = yaml.safe_dump(_readable(plain(config)), allow_unicode=True, sort_keys=False)
    (folder / "config.yaml").write_text(f"{_SIGNATURE}\n{text}", encoding="utf-8")


def _readable(node: Any) -> Any:
    if isinstance(node, list | tuple):
        return [_readable(item) for item in node]
    if not isinstance(node, dict):
        return node if isinstance(node, str | int | float | None) else repr(node)
    values = {key: _readable(value) for key, value in node.items() if key != "_target_"}
    if "_target_" not in node:
        return values
    target = target_of(node)
    return {"_target_": f"{target.__module__}.{target.__qualname__}", **values}

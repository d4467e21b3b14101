"""Loading lazy configs, overriding their keys, and building what they describe."""

import difflib
import importlib.resources
import logging
import pydoc
import re
import runpy
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from detectron2.config import LazyConfig
from detectron2.utils.file_io import PathManager
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from d2ext.errors import InputError

_PROJECTS = ("pwood", "ssopdet")
_EXPERIMENTS = "experiments"

# iopath otherwise prints a traceback about its telemetry whenever a config is read.
PathManager.set_logging(False)
logging.getLogger("iopath").setLevel(logging.CRITICAL)


def get_config(name: str, overrides: Iterable[str] = ()) -> DictConfig:
    """Load a config by path or by packaged name, such as "pwood/default".

    Args:
        name: A Python file, or one of `config_names()`.
        overrides: "key=value" items. The key must exist, and the value must suit it.
    """
    root = _packaged_root()
    packaged = name.removeprefix("configs/").removesuffix(".py")
    if Path(name).is_file():
        config = _load(Path(name))
    elif (root / f"{packaged}.py").is_file():
        config = _load(root / f"{packaged}.py")
    elif packaged in (experiments := _experiments()):
        base, changes = experiments[packaged]
        config = get_config(base)
        for key, value in changes.items():
            set_value(config, key, value)
    else:
        hint = _suggestion(packaged, config_names()) or "Try pwood/default or ssopdet/default."
        raise InputError(f"{name}: no such config file or packaged config. {hint}")
    for item in overrides:
        key, equals, text = item.partition("=")
        if not equals:
            raise InputError(f"{item}: an override needs the form key=value.")
        set_value(config, key, _parse_value(key, text, _current(config, key)))
    return config


def config_names() -> list[str]:
    """Return the names of all packaged configs."""
    files = [
        f"{project}/{path.stem}"
        for project in _PROJECTS
        for path in (_packaged_root() / project).glob("*.py")
        if path.stem != _EXPERIMENTS
    ]
    return sorted([*files, *_experiments()])


def set_value(config: DictConfig, key: str, value: Any) -> None:
    """Set an existing key. Text stays text, even where it looks like an interpolation."""
    _current(config, key)
    OmegaConf.update(config, key, _escaped(value), merge=False)


def plain(node: Any) -> Any:
    """Return a config node as dictionaries and lists, with interpolations resolved."""
    try:
        return OmegaConf.to_container(node, resolve=True) if OmegaConf.is_config(node) else node
    except OmegaConfBaseException as error:
        raise InputError(f"Bad config: {str(error).splitlines()[0]}. Check it.") from error


def target_of(node: Mapping[str, Any]) -> Any:
    """Return the callable of a lazy call. `LazyCall` stores dataclasses by name."""
    target = node["_target_"]
    return pydoc.locate(target) if isinstance(target, str) else target


def build(node: Any, **extra: Any) -> Any:
    """Instantiate a lazy call, passing `extra` to it too.

    Unlike Detectron2's `instantiate`, this hands over tuples and dictionaries, never OmegaConf
    containers, which are slow to read and cannot be loaded from a checkpoint.
    """
    node = plain(node)
    if isinstance(node, list):
        return tuple(build(item) for item in node)
    if not isinstance(node, dict):
        return node
    arguments = {key: build(value) for key, value in node.items() if key != "_target_"}
    if "_target_" not in node:
        return arguments
    target = target_of(node)
    try:
        return target(**arguments, **extra)
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        name = getattr(target, "__name__", node["_target_"])
        raise InputError(f"Bad config for {name}: {error}") from error


def _packaged_root() -> Path:
    return Path(str(importlib.resources.files("d2ext_configs")))


def _experiments() -> dict[str, tuple[str, dict[str, Any]]]:
    """Collect the configs that are a parent's name and a few changes, and have no file."""
    return {
        f"{path.parent.name}/{name}": entry
        for path in _packaged_root().glob(f"*/{_EXPERIMENTS}.py")
        for name, entry in runpy.run_path(str(path))["EXPERIMENTS"].items()
    }


def _load(path: Path) -> DictConfig:
    if path.suffix != ".py":
        raise InputError(f"{path}: a config is a Python file. Give one, or a packaged name.")
    config = LazyConfig.load(str(path))
    missing = [key for key in ("data", "model", "method", "train") if key not in config]
    if missing:
        raise InputError(f"{path}: defines no {', '.join(missing)}. Start from pwood/default.")
    OmegaConf.set_struct(config, True)
    return config


def _current(config: DictConfig, key: str) -> Any:
    node: Any = config
    parts = key.split(".")
    for depth, part in enumerate(parts):
        known = [str(k) for k in node if k != "_target_"] if isinstance(node, DictConfig) else []
        if part not in known:
            siblings = [".".join([*parts[:depth], k]) for k in known]
            hint = _suggestion(".".join(parts[: depth + 1]), siblings)
            hint = hint or f"The keys at that level are: {', '.join(known) or 'none'}."
            raise InputError(f"{key}: no such config key. {hint}")
        node = node[part]
    return node


def _parse_value(key: str, text: str, current: Any) -> Any:
    if text in ("None", "null"):
        return None
    if isinstance(current, str):
        return text[1:-1] if re.fullmatch(r"""(['"]).*\1""", text) else text
    try:
        value = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))["value"]  # type: ignore[index,call-overload]
    except (yaml.YAMLError, OmegaConfBaseException):
        value = text
    if isinstance(current, bool):
        fits, expected = isinstance(value, bool), "True or False"
    elif isinstance(current, int):
        fits, expected = type(value) is int, "a whole number"
    elif isinstance(current, float):
        fits, expected = type(value) in (int, float), "a number"
    elif OmegaConf.is_list(current):
        fits, expected = isinstance(value, list), "a list, such as [a,b]"
    else:
        fits, expected = current is None, "its own keys to be set one by one"
    if not fits:
        raise InputError(f"{key}={text}: this key needs {expected}.")
    return value


def _escaped(value: Any) -> Any:
    if isinstance(value, str | Path):
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", str(value))
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    return [_escaped(item) for item in value] if isinstance(value, list | tuple) else value


def _suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1, cutoff=0.75)
    return f"Did you mean {close[0]}?" if close else ""

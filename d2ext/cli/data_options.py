"""The options of every command that reads labels."""

import argparse
from pathlib import Path
from typing import Any


def add_data_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "reading labels", "Only needed where a message asks for them."
    )
    group.add_argument("--format", help="dota, voc, yolo, coco, csv, vector or review")
    group.add_argument(
        "--images", type=Path, metavar="PATH", help="the images, if not with the labels"
    )
    group.add_argument(
        "--class-field", metavar="NAME", help="the column or attribute with the classes"
    )
    group.add_argument("--layer", metavar="NAME", help="the GeoPackage layer with the objects")
    group.add_argument(
        "--labeled-area",
        type=Path,
        metavar="FILE",
        help="polygons around the ground that was labeled; the rest counts as unlabeled",
    )
    group.add_argument(
        "--rename",
        type=_renaming,
        action="append",
        metavar="OLD=NEW",
        help="rename a class, or merge it into another; may be repeated",
    )


def data_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the keywords for `load_dataset` that the user gave."""
    names = ("format", "images", "class_field", "layer", "labeled_area")
    options = {name: getattr(args, name) for name in names} | {"rename": dict(args.rename or ())}
    return {name: value for name, value in options.items() if value}


def _renaming(text: str) -> tuple[str, str]:
    old, _, new = (part.strip() for part in text.rpartition("="))
    if not (old and new):
        raise argparse.ArgumentTypeError(f"{text!r} is not OLD=NEW")
    return old, new

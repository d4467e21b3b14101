"""Miniature DOTA, DIOR-R and pine trees, laid out as the catalogs expect, with painted objects.

The label files are written here by hand, so that they do not depend on d2ext's writers.
"""

import cv2
import numpy as np

DOTA_NAMES = ("plane", "ship", "harbor")
DIOR_NAMES = ("airplane", "Expressway-Service-area", "ship")
PINE_NAMES = ("dead_pine", "bare_soil")

_COLORS = ((40, 40, 230), (40, 230, 230), (230, 90, 40))
_DOTA_LABELS = ("labelTxt-v1.0/labelTxt", *(f"labelTxt-v{v}/DOTA-v{v}_{{}}" for v in (1.5, 2.0)))
_DIOR_CORNERS = ("left_top", "right_top", "right_bottom", "left_bottom")


def make_dota(root, *, train=10, val=2, test=1):
    """Write `root`/dota with the labels of all three versions, and return that folder.

    Scenes are 256 px square, but the first of train and of val is 1,300 px wide. It makes two
    tiles, of which the right one is empty. v2.0 adds one scene to train, and `test-dev`.
    """
    folder, rng = root / "dota", np.random.default_rng(0)
    numbers = iter(range(10_000))
    for split, count in [("train", train + 1), ("val", val), ("test", test), ("test-dev", 1)]:
        for index in range(count):
            name = f"P{next(numbers):04}"
            width = 1300 if index == 0 and not split.startswith("test") else 256
            image = folder / split / "images" / f"part{1 + index % 2}" / f"{name}.png"
            objects = paint(image, rng, (width, 256), DOTA_NAMES)
            if split.startswith("test"):
                continue
            lines = ["imagesource:GoogleEarth", "gsd:0.5"]
            lines += [f"{' '.join(map(str, corners.ravel()))} {cls} 0" for cls, corners in objects]
            only_v20 = split == "train" and index == train
            for labels in _DOTA_LABELS[2:] if only_v20 else _DOTA_LABELS:
                _write(folder / split / labels.format(split) / f"{name}.txt", "\r\n".join(lines))
    return folder


def make_dior(root, *, trainval=10, test=3):
    """Write `root`/dior with images of 256 px, and return that folder."""
    folder, rng = root / "dior", np.random.default_rng(0)
    names = [f"{number + 1:05}" for number in range(trainval + test)]
    parts = {"train": names[:trainval:2], "val": names[1:trainval:2], "test": names[trainval:]}
    for split, listed in parts.items():
        _write(folder / "ImageSets" / "Main" / f"{split}.txt", "\n".join(listed))
        images = folder / ("JPEGImages-test" if split == "test" else "JPEGImages-trainval")
        for name in listed:
            boxes = []
            for cls, corners in paint(images / f"{name}.jpg", rng, (256, 256), DIOR_NAMES):
                tags = [f"{axis}_{corner}" for corner in _DIOR_CORNERS for axis in "xy"]
                boxes.append((cls, "robndbox", dict(zip(tags, corners.ravel(), strict=True))))
            _write_xml(folder / "Annotations" / "Oriented Bounding Boxes" / f"{name}.xml", boxes)
    return folder


def make_pine(root, *, regions=("east", "north", "west"), mosaics=3):
    """Write `root`/pine, and return that folder.

    In each region the first mosaic is a whole TIFF of 1,200 x 256 px. The others are folders of
    three 256 px tiles, of which the last is too flat for the entropy filter.
    """
    folder, rng = root / "pine", np.random.default_rng(0)
    for region in regions:
        images = {folder / region / "flight0.tif": 1200}
        for mosaic in range(1, mosaics):
            tiles = folder / region / f"flight{mosaic}"
            images |= {tiles / f"{mosaic}_{name}.jpg": 256 for name in ("a", "b", "flat")}
        for image, width in images.items():
            boxes = []
            contrast = 2 if "flat" in image.name else 128
            for cls, corners in paint(image, rng, (width, 256), PINE_NAMES, contrast=contrast):
                envelope = [*corners.min(axis=0), *corners.max(axis=0)]
                tags = ("xmin", "ymin", "xmax", "ymax")
                boxes.append((cls, "bndbox", dict(zip(tags, envelope, strict=True))))
            _write_xml(image.with_suffix(".xml"), boxes)
    return folder


def paint(path, rng, size, classes, *, contrast=128):
    """Paint four bars, colored by class, into the left 256 px of a mottled image.

    Returns each bar's class and its (4, 2) integer corners.
    """
    coarse = rng.integers(0, contrast, (size[1] // 16, size[0] // 16), np.uint8)
    pixels = cv2.cvtColor(cv2.resize(coarse + 20, size), cv2.COLOR_GRAY2BGR)
    objects = []
    for index, center in enumerate([(64, 64), (192, 64), (64, 192), (192, 192)]):
        center = np.add(center, rng.uniform(-20, 20, 2))
        box = (center, (rng.uniform(40, 64), rng.uniform(16, 24)), rng.uniform(-80, 80))
        corners = cv2.boxPoints(box).round().astype(np.int32)
        cv2.fillConvexPoly(pixels, corners, _COLORS[index % len(classes)])
        objects.append((classes[index % len(classes)], corners))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(cv2.imencode(path.suffix, pixels)[1])
    return objects


def _write_xml(path, boxes):
    text = ""
    for name, tag, values in boxes:
        inner = "".join(f"<{key}>{value}</{key}>" for key, value in values.items())
        text += (
            f"<object><name>{name}</name><difficult>0</difficult><{tag}>{inner}</{tag}></object>"
        )
    _write(path, f"<annotation>{text}</annotation>")


def _write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(f"{text}\n".encode())

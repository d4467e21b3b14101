"""What an image's header says, without decoding its pixels."""

import math
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from threading import Lock

import numpy as np
import rasterio
import rasterio.warp
from PIL import ExifTags, Image
from rasterio._err import CPLE_BaseError
from rasterio.crs import CRS
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.transform import Affine

from d2ext.errors import InputError

TIFF_SUFFIXES = (".tif", ".tiff")
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", *TIFF_SUFFIXES)

# Anything but a TIFF is decoded whole. The largest DOTA scene has 0.8 billion pixels.
MAX_PHOTO_PIXELS = 1_000_000_000
Image.MAX_IMAGE_PIXELS = MAX_PHOTO_PIXELS

_QUARTER_TURNED = (5, 6, 7, 8)  # EXIF orientations that swap width and height
_GEOCENTRIC = "EPSG:4978"
_WARNING_FILTERS = Lock()  # all threads share them


@dataclass(frozen=True)
class ImageInfo:
    """An image's size as it is displayed, its bands, and its place on the map.

    Attributes:
        transform: From pixels to the coordinates of `crs`, if the image has one.
        resolution: Meters of ground per pixel, if the image has a CRS.
    """

    width: int
    height: int
    bands: tuple[str, ...]
    dtype: str
    nodata: float | None = None
    crs: CRS | None = None
    transform: Affine | None = None
    resolution: float | None = None


def is_image(path: Path) -> bool:
    """Tell whether the name is that of an image, and not of a hidden file."""
    return path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith(".")


def is_tiff(path: Path) -> bool:
    return path.suffix.lower() in TIFF_SUFFIXES


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn the libraries' failures on `path` into an error that names it."""
    try:
        yield
    except Image.DecompressionBombError as error:
        raise _too_large(path) from error
    except UnicodeEncodeError as error:  # GDAL takes only UTF-8 paths
        shown = os.fsencode(path.absolute()).decode(errors="backslashreplace")
        raise InputError(f"{shown}: this path is not UTF-8. Rename the file or folder.") from error
    except (OSError, RasterioError, SyntaxError) as error:
        cause = error.__cause__ or error
        raise InputError(f"{path}: cannot read this image ({cause}). Replace it.") from error


@contextmanager
def without_place_warning() -> Iterator[None]:
    """Keep rasterio from warning that a file it opens is not georeferenced."""
    ignoring = warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning)
    with _WARNING_FILTERS, ignoring:
        yield


def open_tiff(path: Path) -> rasterio.DatasetReader:
    with reading(path), without_place_warning():
        # Naming the driver keeps a disguised VRT from reading other files or addresses.
        return rasterio.open(path.absolute(), driver="GTiff")


def describe(path: Path) -> ImageInfo:
    """Read an image's header."""
    if is_tiff(path):
        with open_tiff(path) as tiff:
            return _describe_tiff(tiff)
    with reading(path), Image.open(path) as photo:
        width, height = photo.size
        if width * height > MAX_PHOTO_PIXELS:
            raise _too_large(path)
        # Without this test, Pillow decodes a whole PNG to look for a tag after the pixels.
        if "exif" in photo.info and photo.getexif().get(ExifTags.Base.Orientation) in (
            _QUARTER_TURNED
        ):
            width, height = height, width
        dtype = "uint16" if photo.mode.startswith("I") else "uint8"
        return ImageInfo(width, height, photo.getbands(), dtype)


def _too_large(path: Path) -> InputError:
    return InputError(
        f"{path}: has more than {MAX_PHOTO_PIXELS:,} pixels, too many to decode at once. "
        "Save it as a TIFF, which is read by window."
    )


def _describe_tiff(tiff: rasterio.DatasetReader) -> ImageInfo:
    placed = not tiff.transform.is_identity
    return ImageInfo(
        width=tiff.width,
        height=tiff.height,
        bands=tuple(band.name for band in tiff.colorinterp),
        dtype=tiff.dtypes[0],
        nodata=tiff.nodata,
        crs=tiff.crs if placed and tiff.crs else None,
        transform=tiff.transform if placed else None,
        resolution=_ground_resolution(tiff) if placed and tiff.crs else None,
    )


def _ground_resolution(tiff: rasterio.DatasetReader) -> float:
    """Measure the central pixel on the ground: map units are degrees, feet or stretched meters."""
    if not (tiff.crs.is_projected or tiff.crs.is_geographic):  # a local site grid
        return math.sqrt(abs(tiff.transform.determinant)) * tiff.crs.units_factor[1]
    x, y = tiff.width / 2, tiff.height / 2
    xs, ys = np.reshape(tiff.transform[:6], (2, 3)) @ [[x, x + 1, x], [y, y, y + 1], [1, 1, 1]]
    problem = (
        f"{tiff.name}: its coordinates ({xs[0]:g}, {ys[0]:g}) are no place in its CRS. "
        "Assign the right CRS, as with `gdal_edit -a_srs`."
    )
    try:
        points = rasterio.warp.transform(tiff.crs, _GEOCENTRIC, xs, ys, [0.0] * 3)
    except CPLE_BaseError as error:
        raise InputError(problem) from error
    center, right, below = zip(*points, strict=True)
    resolution = math.sqrt(math.dist(center, right) * math.dist(center, below))
    if not 0 < resolution < math.inf:
        raise InputError(problem)
    return resolution

"""Reading windows of any image as 8-bit RGB, with black where there is no data."""

import math
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, Self

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from rasterio.enums import ColorInterp, MaskFlags, Resampling
from rasterio.windows import Window as TiffWindow

from d2ext.raster.info import describe, is_tiff, open_tiff, reading
from d2ext.raster.windows import Window

Pixels = NDArray[np.uint8]  # (H, W, 3), RGB

_RGB = (ColorInterp.red, ColorInterp.green, ColorInterp.blue)
_SAMPLE_ROWS = 64


class Raster(ABC):
    """An open image, resampled so that a point (x, y) of the file lies at (x, y) * scale."""

    def __init__(self, path: Path, width: int, height: int, scale: float) -> None:
        self.path, self.scale = path, scale
        self.width, self.height = max(round(width * scale), 1), max(round(height * scale), 1)

    def read(self, window: Window | None = None) -> Pixels:
        """Return a window, or else the whole image. What lies outside the image is black."""
        window = window or Window(0, 0, self.width, self.height)
        x, y = max(window.x, 0), max(window.y, 0)
        width = min(window.x + window.width, self.width) - x
        height = min(window.y + window.height, self.height) - y
        pixels = np.zeros((window.height, window.width, 3), np.uint8)
        if width > 0 and height > 0:
            left, top = x - window.x, y - window.y
            with reading(self.path):
                inside = self._read_inside(Window(x, y, width, height))
            pixels[top : top + height, left : left + width] = inside
        return pixels

    @abstractmethod
    def _read_inside(self, window: Window) -> Pixels: ...

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The memory that the open image holds."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def open_raster(path: Path, scale: float = 1.0) -> Raster:
    """Open an image. A TIFF is read by window; other formats are decoded once."""
    return _Tiff(path, scale) if is_tiff(path) else _Photo(path, scale)


class _Photo(Raster):
    def __init__(self, path: Path, scale: float) -> None:
        info = describe(path)
        super().__init__(path, info.width, info.height, scale)
        with reading(path), Image.open(path) as photo:
            if "exif" in photo.info:
                ImageOps.exif_transpose(photo, in_place=True)
            if info.dtype != "uint8":
                gray = np.asarray(photo)
                pixels = np.dstack([_to_8_bits(gray, _white_level(gray[gray > 0]))] * 3)
            elif photo.has_transparency_data:
                rgba = np.asarray(photo.convert("RGBA"))
                pixels = rgba[..., :3] * (rgba[..., 3:] > 0)
            else:
                pixels = np.asarray(photo if photo.mode == "RGB" else photo.convert("RGB"))
        if scale != 1:
            method = cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
            pixels = cv2.resize(pixels, (self.width, self.height), interpolation=method)
        self._pixels: Pixels = pixels

    def _read_inside(self, window: Window) -> Pixels:
        x, y, width, height = window
        return self._pixels[y : y + height, x : x + width]

    @property
    def nbytes(self) -> int:
        return self._pixels.nbytes

    def close(self) -> None:
        self._pixels = np.zeros((0, 0, 3), np.uint8)


class _Tiff(Raster):
    def __init__(self, path: Path, scale: float) -> None:
        self._file = file = open_tiff(path)
        super().__init__(path, file.width, file.height, scale)
        tags = file.colorinterp
        if all(color in tags for color in _RGB):
            self._bands = [tags.index(color) + 1 for color in _RGB]
        else:
            self._bands = [1, 2, 3] if file.count >= 3 else [1]
        self._palette = None
        if tags[0] == ColorInterp.palette:
            self._palette = np.array([rgba[:3] for rgba in file.colormap(1).values()], np.uint8)
        self._mask_flags = file.mask_flag_enums[self._bands[0] - 1]
        self._white = 255.0
        if file.dtypes[0] != "uint8" and self._palette is None:
            with reading(path):
                self._white = _white_level(self._sample())

    def _read_inside(self, window: Window) -> Pixels:
        x, y, width, height = (value / self.scale for value in window)
        source = TiffWindow(
            x, y, min(width, self._file.width - x), min(height, self._file.height - y)
        )
        values, valid = self._read_bands(source, (window.height, window.width))
        if self._palette is not None:
            pixels = self._palette[values[..., 0]]
        else:
            pixels = _to_8_bits(values, self._white)
        return pixels if valid is None else pixels * valid[..., None]

    def _read_bands(
        self, source: TiffWindow, shape: tuple[int, int]
    ) -> tuple[NDArray[Any], NDArray[np.bool_] | None]:
        """Return (H, W, 1 or 3) values, and (H, W) validity unless all pixels are valid."""
        method = Resampling.average if self.scale < 1 else Resampling.bilinear
        if self._palette is not None:
            method = Resampling.nearest
        values = self._file.read(
            self._bands, window=source, out_shape=(len(self._bands), *shape), resampling=method
        )
        valid = None
        if MaskFlags.nodata in self._mask_flags:
            # A pixel is missing only if all its bands are: one band can equal nodata by chance.
            valid = (values != self._file.nodata).any(axis=0)
        elif MaskFlags.all_valid not in self._mask_flags:
            valid = self._file.read_masks(self._bands[0], window=source, out_shape=shape) > 0
        return values.transpose(1, 2, 0), valid

    def _sample(self) -> NDArray[Any]:
        """Return valid values from rows spread over the file, more of them if it is sparse."""
        file = self._file
        found = []
        for count in (_SAMPLE_ROWS, _SAMPLE_ROWS * 16):
            for row in np.unique(np.linspace(0, file.height - 1, count).astype(int)):
                source = TiffWindow(0, row, file.width, 1)
                values, valid = self._read_bands(source, (1, min(file.width, 4096)))
                values = values if valid is None else values[valid]
                found.append(values[values > 0])
            if any(map(len, found)):
                break
        return np.concatenate(found)

    @property
    def nbytes(self) -> int:
        return 0

    def close(self) -> None:
        self._file.close()


def _white_level(sample: NDArray[Any]) -> float:
    """Guess the value that means white, as the full range of the bit depth that the values use.

    Stretching between percentiles would give a 16-bit copy of an image other colors than its
    8-bit original, and color is what tells a dead tree from a living one.
    """
    sample = sample[np.isfinite(sample)]
    if not len(sample):
        return float(np.iinfo(sample.dtype).max) if sample.dtype.kind in "iu" else 1.0
    bright = float(np.percentile(sample, 99.9))
    if sample.dtype.kind == "f" and bright <= 2:
        return 1.0
    return max(2.0 ** math.ceil(math.log2(bright + 1)) - 1, 255.0)


def _to_8_bits(values: NDArray[Any], white: float) -> Pixels:
    if values.dtype == np.uint8:
        return values
    scaled = np.nan_to_num(values.astype(np.float32)) * np.float32(255 / white)
    return scaled.round().clip(0, 255).astype(np.uint8)

"""Reading windows of any image as 8-bit RGB, with black where there is no data."""

import math
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, Self

import numpy as np
import rasterio
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps
from rasterio.enums import ColorInterp, MaskFlags, Resampling
from rasterio.windows import Window as TiffWindow

from d2ext.errors import InputError
from d2ext.raster.blocks import Blocks
from d2ext.raster.info import describe, is_tiff, open_tiff, reading
from d2ext.raster.png import read_png
from d2ext.raster.windows import Window

Pixels = NDArray[np.uint8]  # (H, W, 3), RGB

_RGB = (ColorInterp.red, ColorInterp.green, ColorInterp.blue)
_SPECK = np.ones((7, 7), np.uint8)
_SAMPLE_BLOCKS = 128
_SAMPLES_PER_BLOCK = 4096
_STRIP_PIXELS = 2**18


class Raster(ABC):
    """An open image, resampled so that a point (x, y) of the file lies at (x, y) * scale.

    Attributes:
        striped: Whether reading a window decodes its rows from edge to edge.
    """

    striped = False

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

    def stores(self, window: Window) -> bool:
        """Tell, without decoding, whether a window can hold data. If not, it is black."""
        return True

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
    with reading(path), rasterio.Env():
        return _Tiff(path, scale) if is_tiff(path) else _InMemory(path, _decode(path), scale)


def array_raster(image: NDArray[Any], scale: float = 1.0) -> Raster:
    """Open an (H, W) gray or (H, W, bands) array, whose first three bands are RGB."""
    bands = np.atleast_3d(image)
    if image.ndim not in (2, 3) or not image.size or bands.shape[2] not in (1, 3, 4):
        raise InputError(
            f"An array of shape {image.shape} is no image. Give (height, width, 3) RGB, with the "
            "bands last."
        )
    return _InMemory(Path(), _to_rgb(bands[..., :3]), scale)


def _decode(path: Path) -> Pixels:
    info = describe(path)
    with Image.open(path) as photo:
        if _is_plain_png(photo):
            photo.verify()  # GDAL would not notice that the file is cut off
            return read_png(path)
        if "exif" in photo.info:
            ImageOps.exif_transpose(photo, in_place=True)
        if info.dtype != "uint8":
            return _to_rgb(np.asarray(photo)[..., None])
        if photo.has_transparency_data:
            rgba = np.asarray(photo.convert("RGBA"))
            return rgba[..., :3] * (rgba[..., 3:] > 0)
        return _rgb_of(photo)


def _is_plain_png(photo: ImageFile.ImageFile) -> bool:
    # The mode says RGB for 16 bits too; the layout of the stored pixels does not.
    is_rgb = photo.format == "PNG" and [tile[3] for tile in photo.tile] == ["RGB"]
    return is_rgb and not (photo.has_transparency_data or "exif" in photo.info)


def _rgb_of(photo: Image.Image) -> Pixels:
    """Copy by strips, since Pillow makes two more copies of what it hands to NumPy."""
    width, height = photo.size
    pixels = np.empty((height, width, 3), np.uint8)
    rows = max(_STRIP_PIXELS // width, 1)
    for top in range(0, height, rows):
        strip = photo.crop((0, top, width, min(top + rows, height)))
        strip = strip if strip.mode == "RGB" else strip.convert("RGB")
        pixels[top : top + rows] = np.asarray(strip)
    return pixels


def _to_rgb(values: NDArray[Any]) -> Pixels:
    """Convert a whole (H, W, 1 or 3) image."""
    if values.dtype != np.uint8:
        values = _to_8_bits(values, _white_level(values[values > 0]))
    return values if values.shape[2] == 3 else values.repeat(3, axis=2)


class _InMemory(Raster):
    def __init__(self, path: Path, pixels: Pixels, scale: float) -> None:
        super().__init__(path, pixels.shape[1], pixels.shape[0], scale)
        if scale != 1:
            import cv2  # slow to load, and most images need none of it

            method = cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
            # Given a size, OpenCV would stretch by its rounding error.
            fy, fx = (max(scale, 1 / side) for side in pixels.shape[:2])
            pixels = np.asarray(cv2.resize(pixels, None, fx=fx, fy=fy, interpolation=method))
        self._pixels = pixels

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
        # First, because once GDAL has looked for a mask it no longer reports a broken index.
        self._blocks = Blocks(file, self._bands)
        self._palette = None
        if tags[0] == ColorInterp.palette:
            self._palette = np.array([rgba[:3] for rgba in file.colormap(1).values()], np.uint8)
        # GDAL's mask ignores an alpha band if the file has nodata too, or more than four bands.
        self._alpha = tags.index(ColorInterp.alpha) + 1 if ColorInterp.alpha in tags else None
        self._has_mask = file.mask_flag_enums[self._bands[0] - 1] == [MaskFlags.per_dataset]
        self.striped = self._blocks.width >= file.width
        self._white = 255.0
        if file.dtypes[0] != "uint8" and self._palette is None:
            self._white = _white_level(self._sample())

    def stores(self, window: Window) -> bool:
        with reading(self.path):
            return self._blocks.any_in(TiffWindow(*(value / self.scale for value in window)))

    def _read_inside(self, window: Window) -> Pixels:
        if self.scale == 1:
            return self._read_pixels(window)
        # GDAL resamples the rim of a request from too few pixels, so it gets a margin. It would
        # also squeeze in a last pixel that the file only half fills, so that one is repeated.
        start, end = np.array(window[:2]), np.add(window[:2], window[2:])
        whole = np.maximum(np.array(self._file.shape[::-1]) * self.scale + 1e-6, 1).astype(int)
        margin = math.ceil(2 * max(self.scale, 1))
        low, high = np.maximum(start - margin, 0), np.minimum(end + margin, whole)
        pixels = self._read_pixels(Window(*low.tolist(), *(high - low).tolist()))
        right, below = np.maximum(end - high, 0)
        (left, top), (width, height) = start - low, window[2:]
        pixels = np.pad(pixels, [(0, below), (0, right), (0, 0)], "edge")
        return pixels[top : top + height, left : left + width]

    def _read_pixels(self, window: Window) -> Pixels:
        x, y, width, height = (value / self.scale for value in window)
        source = TiffWindow(
            x, y, min(width, self._file.width - x), min(height, self._file.height - y)
        )
        values, valid = self._read_bands(source, (window.height, window.width))
        if self._palette is not None:
            pixels = self._palette[values[..., 0]]
        else:
            pixels = _to_8_bits(values, self._white)
        return pixels if valid is None or valid.all() else pixels * valid[..., None]

    def _read_bands(
        self, source: TiffWindow, shape: tuple[int, int]
    ) -> tuple[NDArray[Any], NDArray[np.bool_] | None]:
        """Return (H, W, 1 or 3) values, and (H, W) validity unless all pixels are valid."""
        file, valid = self._file, None
        if self._has_mask:
            valid = file.read_masks(self._bands[:1], window=source, out_shape=(1, *shape))[0] > 0
        elif self._alpha:
            valid = file.read([self._alpha], window=source, out_shape=(1, *shape))[0] > 0
        if valid is not None and not valid.any():
            return np.zeros((*shape, 1), file.dtypes[0]), valid
        method = Resampling.average if self.scale < 1 else Resampling.bilinear
        if self._palette is not None:
            method = Resampling.nearest
        values = file.read(
            self._bands, window=source, out_shape=(len(self._bands), *shape), resampling=method
        )
        if file.nodata is not None:
            # A pixel is missing only if all its bands are: one band can equal nodata by chance.
            present = (values != file.nodata).any(axis=0)
            if file.nodata == 255 and values.dtype == np.uint8:
                import cv2

                # Overexposed specks are as white as the collar, and dead crowns have many.
                present = cv2.morphologyEx(present.view(np.uint8), cv2.MORPH_CLOSE, _SPECK) > 0
            valid = present if valid is None else valid & present
        return values.transpose(1, 2, 0), valid

    def _sample(self) -> NDArray[Any]:
        """Return valid values from blocks spread over the file, from more if most are blank."""
        found: list[NDArray[Any]] = []
        for blocks in self._blocks.spread(_SAMPLE_BLOCKS):
            for block in blocks:
                values, valid = self._read_bands(block, (int(block.height), int(block.width)))
                values = values if valid is None else values[valid]
                if len(values := values[values > 0]):
                    # A step that is a multiple of 3 would only ever see one band.
                    found.append(values[:: len(values) // _SAMPLES_PER_BLOCK // 3 * 3 + 1].copy())
            if len(found) >= _SAMPLE_BLOCKS // 8:
                break
        return np.concatenate(found) if found else np.zeros(0, self._file.dtypes[0])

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
    # With odd depths too, a scene with nothing over half of white would be twice as bright.
    return max(4.0 ** math.ceil(math.log2(bright + 1) / 2) - 1, 255.0)


def _to_8_bits(values: NDArray[Any], white: float) -> Pixels:
    if values.dtype == np.uint8:
        return values
    scaled = np.nan_to_num(np.clip(values, 0.0, white).astype(np.float32)) * np.float32(255 / white)
    return scaled.round().astype(np.uint8)

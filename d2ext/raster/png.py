"""The fast ways to read and write the commonest PNG: 8-bit RGB."""

import struct
import zlib
from pathlib import Path

import numpy as np
import rasterio
from numpy.typing import NDArray

from d2ext.raster.info import without_place_warning

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_BIT_DEPTH, _TRUECOLOR = 8, 2


def read_png(path: Path) -> NDArray[np.uint8]:
    """Return the (H, W, 3) pixels of an 8-bit RGB file. GDAL takes half of Pillow's time."""
    # Given a path, GDAL would list its folder for sidecar files, and refuse it if not UTF-8.
    with rasterio.MemoryFile(path.read_bytes()) as memory:
        with without_place_warning():
            file = memory.open(driver="PNG")
        with file:
            pixels = np.empty((file.height, file.width, 3), np.uint8)
            file.read(out=pixels.transpose(2, 0, 1))
    return pixels


def write_stored_png(path: Path, pixels: NDArray[np.uint8]) -> None:
    """Write (H, W, 3) RGB without compression.

    Pillow filters the rows even then, which takes six times as long, and loading OpenCV takes as
    long as writing thirty tiles.
    """
    height, width, _ = pixels.shape
    rows = np.empty((height, 1 + 3 * width), np.uint8)
    rows[:, 0], rows[:, 1:] = 0, pixels.reshape(height, -1)  # each row starts with "no filter"
    header = struct.pack(">IIBB3x", width, height, _BIT_DEPTH, _TRUECOLOR)
    with path.open("wb") as file:
        file.write(_SIGNATURE)
        for kind, data in (b"IHDR", header), (b"IDAT", zlib.compress(rows.data, 0)), (b"IEND", b""):
            checksum = zlib.crc32(data, zlib.crc32(kind))
            file.writelines([len(data).to_bytes(4), kind, data, checksum.to_bytes(4)])

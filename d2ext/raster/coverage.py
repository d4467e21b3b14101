"""Where an image has data. A mosaic's frame also holds a collar that has none."""

from pathlib import Path

import numpy as np
import rasterio.features
import shapely
from rasterio.transform import Affine

from d2ext.geometry.boxes import Floats
from d2ext.raster.info import describe
from d2ext.raster.reader import Raster
from d2ext.raster.stream import read_reduced
from d2ext.raster.windows import Window

_REACH = 2  # pixels around a point, since a single one can be black by chance
_FOOTPRINT_CELLS = 2048  # along the longer side


def has_data(raster: Raster, points: Floats) -> bool:
    """Tell whether any of the (N, 2) points has data, reading only around them."""
    corners = np.floor(points).astype(int) - _REACH
    side = 2 * _REACH + 1
    return any(raster.read(Window(x, y, side, side)).any() for x, y in corners.tolist())


def footprint(path: Path) -> shapely.Geometry:
    """Return the ground that has data, in pixels, as traced on a reduced copy."""
    info = describe(path)
    scale = min(_FOOTPRINT_CELLS / max(info.width, info.height), 1.0)
    valid = read_reduced(path, scale).any(axis=2)
    to_pixels = Affine.scale(info.width / valid.shape[1], info.height / valid.shape[0])
    patches = rasterio.features.shapes(valid.view(np.uint8), valid, transform=to_pixels)
    return shapely.MultiPolygon([shapely.geometry.shape(patch) for patch, _ in patches])

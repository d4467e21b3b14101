"""Exact overlap of polygons, without clipping or sorting.

Clipping algorithms decide which corners are inside and which edges cross, and rounding flips
those decisions on twins and shared edges. Here the area is a sum of terms that are continuous in
the corners, so no input is a special case, and the result is differentiable.

A polygon is the signed sum of the strips under its edges. Two strips, under edges f and g, share
the integral of min(f, g) = (f + g - |f - g|) / 2. The (f + g) part cancels over closed outlines,
which leaves the integral of |f - g| over each pair of edges.
"""

from typing import Any

import numpy as np
import shapely
from array_api_compat import device, is_numpy_array
from numpy.typing import NDArray

from d2ext.geometry.boxes import Array, Floats, namespace, polygons_to_envelopes, signed_areas

Indices = NDArray[np.intp]

_TINY = 1e-12
_CPU_CHUNK = 2048  # pairs at a time, so that the temporaries stay in the processor's cache
_GPU_CHUNK = 262_144


def intersection_areas(first: Array, second: Array) -> Array:
    """Return the (N,) float64 areas shared by (N, V, 2) and (N, W, 2) simple polygons, in pairs."""
    xp = namespace(first)
    first, second = xp.astype(first, xp.float64), xp.astype(second, xp.float64)
    chunk = _CPU_CHUNK if str(device(first)) == "cpu" else _GPU_CHUNK
    starts = range(0, max(len(first), 1), chunk)
    return xp.concat([_shared_area(first[i : i + chunk], second[i : i + chunk]) for i in starts])


def paired_iou(first: Array, second: Array) -> Array:
    """Return the (N,) float64 IoU of two lists of polygons, in pairs. Empty polygons give 0."""
    xp = namespace(first)
    areas = [xp.abs(signed_areas(xp.astype(each, xp.float64))) for each in (first, second)]
    shared = xp.minimum(intersection_areas(first, second), xp.minimum(*areas))
    union = areas[0] + areas[1] - shared
    return shared / xp.where(union > 0, union, 1.0)


def pairwise_iou(first: Array, second: Array) -> Array:
    """Return the (N, M) IoU of all pairs of polygons. Only nearby pairs are computed."""
    xp = namespace(first)
    rows, columns = nearby_pairs(host_envelopes(first), host_envelopes(second))
    result = xp.zeros((len(first), len(second)), dtype=xp.float64, device=device(first))
    result[rows, columns] = paired_iou(first[rows], second[columns])
    return result


def nearby_pairs(first: Floats, second: Floats) -> tuple[Indices, Indices]:
    """Return the indices of all pairs of (N, 4) and (M, 4) envelopes that touch."""
    rows, columns = shapely.STRtree(shapely.box(*second.T)).query(shapely.box(*first.T))
    return rows, columns


def to_host(array: Any) -> NDArray[Any]:
    """Return an array or a tensor on any device as a NumPy array."""
    return array if is_numpy_array(array) else array.detach().cpu().numpy()


def host_envelopes(polygons: Any) -> Floats:
    """Return the envelopes of polygons on any device, as a NumPy array."""
    return polygons_to_envelopes(to_host(polygons).astype(np.float64))


def _shared_area(first: Array, second: Array) -> Array:
    xp = namespace(first)
    origin = first[:, :1]
    # Pairs go on the last axis, where broadcasting over the 4 x 4 edges leaves long inner loops.
    left_a, right_a, y_a, slope_a, sign_a = (part[:, None] for part in _edges(first - origin))
    left_b, right_b, y_b, slope_b, sign_b = (part[None] for part in _edges(second - origin))
    left, right = xp.maximum(left_a, left_b), xp.minimum(right_a, right_b)
    width = xp.maximum(right, left) - left
    gap_left = y_a - y_b + slope_a * (left - left_a) - slope_b * (left - left_b)
    gap_right = gap_left + (slope_a - slope_b) * width
    total = xp.abs(gap_left) + xp.abs(gap_right)
    # Where the edges cross, the gap forms two triangles, which are smaller than the trapezoid.
    product = gap_left * gap_right
    twice_mean_gap = total + (product - xp.abs(product)) / (total + _TINY)
    return xp.abs(xp.sum(sign_a * sign_b * width * twice_mean_gap, axis=(0, 1))) / 4


def _edges(polygons: Array) -> tuple[Array, Array, Array, Array, Array]:
    """Return each edge's left x, right x, y at the left, slope and direction, all (V, N)."""
    xp = namespace(polygons)
    x, y = (xp.stack([polygons[:, v, i] for v in range(polygons.shape[1])]) for i in (0, 1))
    next_x, next_y = xp.roll(x, -1, axis=0), xp.roll(y, -1, axis=0)
    run = next_x - x
    slope = (next_y - y) / xp.where(xp.abs(run) > _TINY, run, 1.0)
    y_left = xp.where(run > 0, y, next_y)
    return xp.minimum(x, next_x), xp.maximum(x, next_x), y_left, slope, xp.sign(run)

"""Planning the overlapping tiles that cover an image."""

from typing import NamedTuple


class Window(NamedTuple):
    """A rectangle of pixels. It may reach past the image."""

    x: int
    y: int
    width: int
    height: int


def tile_starts(length: int, size: int, overlap: int) -> list[int]:
    """Return where tiles start along one axis. The last is moved back to end with the image."""
    if not 0 <= overlap < size:
        raise ValueError(f"Need 0 <= overlap < tile size, got {overlap} and {size}.")
    last = max(length - size, 0)
    return [*range(0, last, size - overlap), last]


def plan_windows(width: int, height: int, size: int, overlap: int) -> list[Window]:
    """Cover an image row by row. Tiles are smaller than `size` only if the image is."""
    return [
        Window(x, y, min(size, width), min(size, height))
        for y in tile_starts(height, size, overlap)
        for x in tile_starts(width, size, overlap)
    ]

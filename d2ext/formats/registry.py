"""The formats that can be read."""

from d2ext.formats import dota, voc, yolo
from d2ext.formats.source import Format

FORMATS: tuple[Format, ...] = (dota.FORMAT, voc.FORMAT, yolo.FORMAT)
"""A file belongs to the first format that recognizes it, so special cases come first."""

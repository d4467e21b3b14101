"""The data sets of the two papers, read from the folder that DETECTRON2_DATASETS names."""

from d2ext.data.builtin import dior, dota, pine
from d2ext.data.builtin.common import Entry


def builtin_sets() -> dict[str, Entry]:
    """Return each name's loader and metadata. Nothing is read but the names of pine regions."""
    return dota.entries() | dior.entries() | pine.entries()

"""Label files: one module per format, all reading into the same records."""

from d2ext.formats.load import load_dataset

__all__ = ["load_dataset"]

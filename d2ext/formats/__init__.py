"""Label files: one module per format, all reading into the same records."""

from d2ext.formats.load import load_dataset
from d2ext.formats.write import write_dataset

__all__ = ["load_dataset", "write_dataset"]

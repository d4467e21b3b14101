"""Train aerial-image detectors from few, cheap labels, and turn huge rasters into maps."""

__version__ = "0.1.0"

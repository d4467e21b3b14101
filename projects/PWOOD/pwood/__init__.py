"""PWOOD: partial weakly-supervised oriented object detection (arXiv 2507.02751)."""

"""Boxes, polygons, IoU and NMS. The same code runs on NumPy arrays and on tensors."""

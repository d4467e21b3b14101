"""Stored models, and prediction on images of any size."""

"""A GeoPackage of detections that someone has reviewed."""

DETECTIONS = "detections"
FIELD = "review"
UNREVIEWED, ACCEPTED, REJECTED = "unreviewed", "accepted", "rejected"
IMAGES_KEY = "D2EXT_IMAGES"

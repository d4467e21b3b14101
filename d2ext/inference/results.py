"""The detections of one image, with what it takes to name them and to put them on a map."""

from dataclasses import dataclass
from pathlib import Path

from d2ext.raster.info import ImageInfo
from d2ext.records import Detections


@dataclass(frozen=True, eq=False)
class Result:
    """What a model found in an image.

    Attributes:
        name: The image's `Scene.name`.
        found: In the image's pixels.
    """

    name: str
    image: Path
    info: ImageInfo
    found: Detections

    @property
    def source(self) -> str:
        """The file's name, with as many folders as it takes to tell it from its namesakes."""
        return self.name.removesuffix(self.image.suffix) + self.image.suffix

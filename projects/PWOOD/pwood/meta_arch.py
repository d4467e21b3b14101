"""The PWOOD detector. Teacher and student are two copies of it."""

from detectron2.modeling import Backbone
from torch import Tensor

from d2ext.modeling.detector import Candidates, Detector
from pwood.fcos import RotatedFCOS
from pwood.prediction import DensePrediction


class PWOOD(Detector):
    """A feature pyramid and a rotated FCOS."""

    rotated = True
    open_set = False
    class_layers = ("class_tower.predictor",)

    def __init__(self, *, backbone: Backbone, proposal_generator: RotatedFCOS) -> None:
        super().__init__()
        self.backbone, self.proposal_generator = backbone, proposal_generator
        self.nms_threshold = proposal_generator.nms_threshold
        shapes = backbone.output_shape()
        strides = tuple(shapes[name].stride for name in proposal_generator.in_features)
        if strides != proposal_generator.head.strides:
            raise ValueError(f"The head's strides must be those of its features, {strides}.")

    def dense(self, images: Tensor) -> DensePrediction:
        return self.proposal_generator.dense(self.backbone(images))

    def candidates(self, images: Tensor) -> Candidates:
        return self.proposal_generator.decode(self.dense(images))

"""A feature pyramid that trains quickly on a CPU."""

from detectron2.config import LazyCall as L
from detectron2.modeling import FPN

from d2ext.modeling.backbone import TimmBackbone

small_pyramid = L(FPN)(
    bottom_up=L(TimmBackbone)(
        name="resnet18.tv_in1k",
        strides=[8, 16, 32],
        pretrained=True,
        weights=None,  # a local copy of the pretrained weights, to train offline
        frozen_stride=0,
        frozen_norm=False,
    ),
    in_features=["res3", "res4", "res5"],
    out_channels=96,
    norm="BN",
    top_block=None,
)

"""The paper's SS-OPDet, with half of the tiles labeled. experiments.py has the other rows.

The paper gives no schedule. Each stage here is about 50 passes over its 2,100 labeled tiles.
"""

from detectron2.config import LazyCall as L
from fvcore.common.param_scheduler import MultiStepParamScheduler

from d2ext.data.augment import Geometric, Photometric
from d2ext.modeling.backbone import TimmBackbone
from ssopdet.encoder import Projections
from ssopdet.queries import LearnedQueries

from .default import (
    alignment,
    data,
    dataloader,
    evaluator,
    filters,
    fitted,
    framing,
    layer,
    lr_multiplier,
    method,
    mining,
    model,
    optimizer,
    phases,
    teacher,
    teacher_update,
    train,
)

layer.update(channels=256, heads=8, levels=4, points=4, hidden=1024, dropout=0.1)
model.update(
    backbone=L(TimmBackbone)(
        name="resnet50.tv_in1k",
        strides=[8, 16, 32],
        pretrained=True,
        weights=None,
        frozen_stride=4,
        frozen_norm=True,
    ),
    projections=L(Projections)(in_channels=[512, 1024, 2048], channels="${layer.channels}"),
    queries=L(LearnedQueries)(
        channels="${layer.channels}", count=100, most_objects="${fitted.most_objects}"
    ),
    nms_threshold=1.0,
    vote_iou=None,
    discount_unknown=False,
    veto_below=1.0,
)
model.encoder.depth = 6
model.decoder.update(depth=6, refine_boxes=False)

method.update(denoising=None, student_views=None)
method.criterion.update(iou_aware=False, unknown_target=1.0)
method.criterion.matcher.duplicate_iou = 1.0
filters.tiers.update(low=0.3, high=0.5)
mining.use = "multi_scale"
method.miner.update(count=5, start=0.09, max_iou=0.3, duplicate_iou=1.0)
method.dcpl.nms_threshold = 0.7
alignment.use = "on"

data.update(train="pine_train_50", val="pine_val", known=["dead_pine"])
framing.update(scale=800 / 600, crop=800, overlap=128)
dataloader.update(
    labeled=2,
    unlabeled=2,
    near_objects=0.0,
    geometry=L(Geometric)(vertical_flips=False, quarter_turns=False, rotation=0.0, zoom=[0.6, 1.2]),
    colors=L(Photometric)(jitter=0.0),
    strong=L(Photometric)(jitter=0.8, hue=0.1, grayscale=0.2, blur=0.5, blur_sigma=[0.1, 2.0]),
)

train.update(max_iter=100_000, max_gradient_norm=0.1, validations=20, int8_batches=0)
train.checkpointer.period = 2000
optimizer.update(
    lr=2e-4,
    weight_decay=1e-4,
    lr_factors=dict(backbone=0.1, offsets=0.1, reference_points=0.1),
    decay_vectors=True,
)
lr_multiplier.update(
    scheduler=L(MultiStepParamScheduler)(values=[1.0, 0.1], milestones=[84, 100]),
    warmup_length=0.001,
)
teacher_update.update(momentum=0.999, window=0.0)
phases.update(teacher_start=0.5, burn_in=0.5, burn_in_steps=0, unsupervised_weight=1.0)

"""The paper's setting for horizontal boxes, on 2 GPUs. experiments.py adds the data sets."""

from detectron2.config import LazyCall as L
from detectron2.modeling.backbone.fpn import LastLevelP6P7
from fvcore.common.param_scheduler import MultiStepParamScheduler

from d2ext.data.augment import Geometric, Photometric
from d2ext.engine.semi_trainer import ExponentialRamp
from pwood.distillation import Distillation
from pwood.symmetry import ViewPolicy
from pwood.watershed import Watershed

from .default import (
    data,
    dataloader,
    evaluator,
    filters,
    fitted,
    framing,
    lr_multiplier,
    method,
    model,
    optimizer,
    phases,
    teacher,
    teacher_update,
    train,
)

model.backbone.bottom_up.update(name="resnet50.tv_in1k", frozen_stride=4, frozen_norm=True)
model.backbone.update(
    out_channels=256,
    norm="",
    top_block=L(LastLevelP6P7)(in_channels=256, out_channels=256, in_feature="p5"),
)
model.proposal_generator.update(in_features=["p3", "p4", "p5", "p6", "p7"], candidates=10_000)
model.proposal_generator.head.update(depth=4, strides=[8, 16, 32, 64, 128], norm="GN")

method.criterion.roundness = 0.0
method.criterion.weights.update(angle=0.2, axis=0.0)
filters.use = "cpf"
filters.fixed.threshold = 0.02
method.views = L(ViewPolicy)(rotate=0.95, flip=0.05, shrink=0.0, mirror=0.0)
method.distillation = L(Distillation)(
    pooled=False, min_peak=0.05, box=10.0, centerness=10.0, learn_angle=False
)

data.update(label_kind="hbox", min_side=2.0)
framing.update(scale=1.0, crop=1024, tile=1024, overlap=200)
dataloader.update(
    labeled=2,
    unlabeled=1,
    near_objects=0.0,
    margin=0.0,
    geometry=L(Geometric)(vertical_flips=True, quarter_turns=False, rotation=0.0, zoom=[1.0, 1.0]),
    colors=L(Photometric)(jitter=0.0),
    strong=L(Photometric)(jitter=0.8, hue=0.1, grayscale=0.2, blur=0.5, blur_sigma=[0.1, 2.0]),
    outliner=L(Watershed)(radii=[7.0, 208.0], class_radii={}, smoothing=0.0),
)
evaluator.count_difficult = True

train.update(max_iter=120_000, validations=38, int8_batches=0)
train.checkpointer.period = 3200
optimizer.update(lr=1e-4, lr_factors={}, decay_vectors=True)
lr_multiplier.update(
    scheduler=L(MultiStepParamScheduler)(values=[1.0, 1.0, 1.0], milestones=[120, 160, 180]),
    warmup_factor=1 / 3,
    warmup_length=500 / 120_000,
)
teacher_update.window = 0.0
phases.update(
    teacher_start=3200 / 120_000,
    burn_in=12_800 / 120_000,
    burn_in_steps=0,
    unsupervised_weight=1.0,
    ramp=L(ExponentialRamp)(length=2000 / 120_000),
)

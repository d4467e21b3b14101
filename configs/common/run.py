"""What every run has, whatever its method. Times are shares of the run, from 0 to 1."""

from typing import Any

from detectron2.config import LazyCall as L
from detectron2.solver import WarmupParamScheduler
from fvcore.common.param_scheduler import CosineParamScheduler

from d2ext.data.preparation import prepare_data
from d2ext.engine.ema import EMA

data = L(prepare_data)(
    train=None,
    val=None,
    unlabeled=[],
    reader=dict(),  # --format, --images and the other options for reading labels
    labeled=None,
    label_kind=None,
    label_noise=0.0,
    known=[],
    use_unlabeled=True,
    held_out=0.1,
    min_side=1.0,
    seed=0,
)

# Training fills these in from the data. Set them yourself only to build a model without data.
fitted = dict(
    classes=["object"], num_classes=1, crop=256, most_objects=1, burn_in_steps=0, roundness=0.0
)

train: dict[str, Any] = dict(
    output_dir="output/run",
    init_checkpoint=None,  # a model folder to start from
    max_iter=4000,
    minutes=None,  # if set, it takes the place of max_iter
    seed=0,
    device=None,  # a GPU if there is one
    amp=True,  # bfloat16 where the hardware has it
    int8_batches=6,  # to calibrate int8 prediction on; with 0, the model never uses it
    workers=None,  # 4 with a GPU, else 0
    max_gradient_norm=35.0,
    validations=5,
    audits=0,  # how often to score the pseudo-labels against the labels that data.labeled hides
    log_period=20,
    hooks=[],  # lazy calls to further Detectron2 hooks
    checkpointer=dict(period=500, max_to_keep=2),
)

lr_multiplier = L(WarmupParamScheduler)(
    scheduler=L(CosineParamScheduler)(start_value=1.0, end_value=0.01),
    warmup_factor=0.05,
    warmup_length=0.03,
)

teacher_update = L(EMA)(momentum=0.9996, window=0.05)

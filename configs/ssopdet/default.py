"""SS-OPDet for your own data: the same code as the paper's, set to learn in minutes."""

from detectron2.config import LazyCall as L

from d2ext.data.augment import Geometric, Photometric
from d2ext.data.framing import Framing
from d2ext.data.loader import Recipe
from d2ext.engine.protocols import Teacher
from d2ext.engine.semi_trainer import LinearRamp, Phases
from d2ext.engine.solver import adamw
from d2ext.evaluation.evaluator import OpenSetEvaluator
from d2ext.modeling.view_change import StudentViews
from ssopdet.alignment import Alignment
from ssopdet.attention import LayerShape
from ssopdet.criterion import SetCriterion, Weights
from ssopdet.dcpl import DCPL, ConfidenceTiers, LiteralTiers
from ssopdet.decoder import Decoder
from ssopdet.denoising import Denoising
from ssopdet.encoder import Encoder
from ssopdet.matcher import HungarianMatcher
from ssopdet.meta_arch import SSOPDet
from ssopdet.method import SSOPDetMethod
from ssopdet.mining import AttentionDriven, Lookalikes, Miner, QueryGuided
from ssopdet.queries import TwoStageQueries
from ssopdet.wmff import WMFF

from ..common.backbone import small_pyramid as _backbone
from ..common.run import data, fitted, lr_multiplier, teacher_update, train

layer = L(LayerShape)(channels=96, heads=4, levels=3, points=2, hidden=256, dropout=0.0)

model = L(SSOPDet)(
    backbone=_backbone,
    projections=None,
    encoder=L(Encoder)(shape="${layer}", depth=1),
    wmff=L(WMFF)(channels="${layer.channels}", gain=6.0),
    queries=L(TwoStageQueries)(
        channels="${layer.channels}",
        count=60,
        num_classes="${fitted.num_classes}",
        most_objects="${fitted.most_objects}",
    ),
    decoder=L(Decoder)(
        shape="${layer}", depth=2, num_classes="${fitted.num_classes}", refine_boxes=True
    ),
    nms_threshold=0.45,
    vote_iou=0.5,
    discount_unknown=True,
    veto_below=0.05,
)
model.backbone.out_channels = "${layer.channels}"
model.backbone.bottom_up.frozen_stride = 4

mining = dict(
    use="lookalikes",
    lookalikes=L(Lookalikes)(least=0.2),
    multi_scale=L(QueryGuided)(levels=[0, 1, 2]),
    single_scale=L(QueryGuided)(levels=[1]),
    attention=L(AttentionDriven)(),
)
filters = dict(
    use="tiers",
    tiers=L(ConfidenceTiers)(low=0.2, high=0.55),
    literal=L(LiteralTiers)(threshold=0.7),
)
alignment = dict(use="off", off=None, on=L(Alignment)(channels="${layer.channels}", weight=0.1))

method = L(SSOPDetMethod)(
    criterion=L(SetCriterion)(
        weights=L(Weights)(
            classes=2.0, l1=5.0, giou=2.0, objectness=0.1, proposals=3.0, denoising=1.0
        ),
        matcher=L(HungarianMatcher)(classes=2.0, l1=5.0, giou=2.0, duplicate_iou=0.5),
        iou_aware=True,
        unknown_target=1.0,
        positives=6,
    ),
    miner=L(Miner)(
        score="${mining.${mining.use}}", count=6, start=0.2, max_iou=0.2, duplicate_iou=0.5
    ),
    denoising=L(Denoising)(queries=32, noise=0.5),
    dcpl=L(DCPL)(rule="${filters.${filters.use}}", nms_threshold=0.5),
    alignment="${alignment.${alignment.use}}",
    student_views=L(StudentViews)(share=0.5, rotation=0.0, zoom=[0.6, 1.67]),
)

framing = L(Framing)(
    scale=None,
    resolution=None,
    crop=None,
    tile=None,
    overlap=None,
    object_length=[24.0, 40.0],
    crop_range=[224, 384],
    crop_per_object=3.0,
    tile_is_crop=True,
)

dataloader = L(Recipe)(
    crop="${fitted.crop}",
    labeled=8,
    unlabeled=10,
    near_objects=0.5,
    margin=0.0,
    geometry=L(Geometric)(vertical_flips=True, quarter_turns=True, rotation=0.3, zoom=[0.6, 1.67]),
    # Color is what tells a dead tree, so hue barely changes and nothing turns gray.
    colors=L(Photometric)(
        jitter=0.8, brightness=0.3, contrast=0.3, saturation=0.3, hue=0.02, cast=0.1
    ),
    strong=L(Photometric)(
        jitter=0.8, hue=0.03, cast=0.15, grayscale=0.0, blur=0.3, blur_sigma=[0.1, 1.2]
    ),
    outliner=None,
)

teacher = L(Teacher)(keep_frozen=True)
phases = L(Phases)(
    teacher_start=0.1,
    burn_in=0.15,
    burn_in_steps="${fitted.burn_in_steps}",
    unsupervised_weight=1.0,
    ramp=L(LinearRamp)(length=0.05),
)
optimizer = L(adamw)(
    lr=1e-3, weight_decay=0.05, lr_factors=dict(bottom_up=0.1), decay_vectors=False
)
evaluator = L(OpenSetEvaluator)(score_cuts=[0.0, 0.05], recall_level=0.8)

teacher_update.window = 0.2

train["output_dir"] = "output/ssopdet"
train["max_gradient_norm"] = 10.0

"""PWOOD for your own data: a small network that learns in minutes, from any kind of label."""

from detectron2.config import LazyCall as L

from d2ext.data.augment import Geometric, Photometric
from d2ext.data.framing import Framing
from d2ext.data.loader import Recipe
from d2ext.engine.protocols import Teacher
from d2ext.engine.semi_trainer import LinearRamp, Phases
from d2ext.engine.solver import adamw
from d2ext.evaluation.evaluator import DotaEvaluator
from d2ext.modeling.view_change import StudentViews
from pwood.angle_coder import PhaseShiftCoder
from pwood.cpf import FixedThreshold, MixtureFilter, PositivePeakFilter
from pwood.criterion import Criterion, Weights
from pwood.fcos import RotatedFCOS
from pwood.head import RotatedFCOSHead
from pwood.meta_arch import PWOOD
from pwood.method import PWOODMethod
from pwood.pseudo_boxes import BoxDistillation
from pwood.symmetry import ViewPolicy
from pwood.watershed import Watershed

from ..common.backbone import small_pyramid as _backbone
from ..common.run import data, fitted, lr_multiplier, teacher_update, train

model = L(PWOOD)(
    backbone=_backbone,
    proposal_generator=L(RotatedFCOS)(
        in_features=["p3", "p4", "p5"],
        head=L(RotatedFCOSHead)(
            num_classes="${fitted.num_classes}",
            channels="${model.backbone.out_channels}",
            depth=2,
            strides=[8, 16, 32],
            norm="BN",
            angle_coder=L(PhaseShiftCoder)(),
        ),
        classes="${fitted.classes}",
        rotation_agnostic=None,
        candidates=3000,
        min_probability=0.05,
        nms_threshold=0.1,
    ),
)

filters = dict(
    use="fixed",
    cpf=L(MixtureFilter)(fallback=0.02),
    eq6=L(PositivePeakFilter)(fallback=0.02),
    fixed=L(FixedThreshold)(threshold=0.35),
)

method = L(PWOODMethod)(
    criterion=L(Criterion)(
        weights=L(Weights)(
            classes=1.0,
            centerness=1.0,
            box=1.0,
            angle=0.5,
            overlap=10.0,
            watershed=5.0,
            center=0.05,
            consistency=1.0,
            axis=3.0,
        ),
        outline_phase=0.5,
        watershed_kept=0.95,
        min_visible=0.5,
        roundness="${fitted.roundness}",
    ),
    views=L(ViewPolicy)(rotate=0.0, flip=0.0, shrink=0.0, mirror=1.0),
    filter="${filters.${filters.use}}",
    distillation=L(BoxDistillation)(
        views=L(StudentViews)(share=0.35, rotation=0.5, zoom=[0.5, 2.2]),
        doubt=0.05,
        overhang=0.1,
        shape=0.5,
    ),
)

framing = L(Framing)(
    scale=None,
    resolution=None,
    crop=None,
    tile=None,
    overlap=None,
    object_length=[24.0, 40.0],
    crop_range=[128, 320],
    crop_per_object=1.5,
)

dataloader = L(Recipe)(
    crop="${fitted.crop}",
    labeled=8,
    unlabeled=16,
    near_objects=0.75,
    margin=0.2,
    geometry=L(Geometric)(vertical_flips=True, quarter_turns=True, rotation=0.5, zoom=[0.75, 1.33]),
    colors=L(Photometric)(jitter=0.8, brightness=0.25, contrast=0.25, saturation=0.25, hue=0.02),
    strong=L(Photometric)(jitter=0.8, hue=0.03, grayscale=0.0, blur=0.3, blur_sigma=[0.1, 1.2]),
    outliner=L(Watershed)(radii=[4.0, 100.0], class_radii={}, smoothing=2.5),
)

teacher = L(Teacher)(keep_frozen=False)
phases = L(Phases)(
    teacher_start=0.1,
    burn_in=0.5,
    burn_in_steps="${fitted.burn_in_steps}",
    unsupervised_weight=0.5,
    ramp=L(LinearRamp)(length=0.1),
)
optimizer = L(adamw)(
    lr=1e-3, weight_decay=0.05, lr_factors=dict(bottom_up=0.3), decay_vectors=False
)
evaluator = L(DotaEvaluator)(count_difficult=False)

train["output_dir"] = "output/pwood"

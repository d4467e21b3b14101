"""The names under which stored models refer to their parts.

A name never changes once a model was saved with it, nor do the names of its arguments. When a
class moves, only its path here does.
"""

PARTS = {
    "timm_backbone": "d2ext.modeling.backbone.TimmBackbone",
    "fpn": "detectron2.modeling.backbone.fpn.FPN",
    "fpn_p6_p7": "detectron2.modeling.backbone.fpn.LastLevelP6P7",
    "pwood": "pwood.meta_arch.PWOOD",
    "rotated_fcos": "pwood.fcos.RotatedFCOS",
    "rotated_fcos_head": "pwood.head.RotatedFCOSHead",
    "phase_shift_coder": "pwood.angle_coder.PhaseShiftCoder",
    "direct_coder": "pwood.angle_coder.DirectCoder",
    "ssopdet": "ssopdet.meta_arch.SSOPDet",
    "projections": "ssopdet.encoder.Projections",
    "deformable_encoder": "ssopdet.encoder.Encoder",
    "deformable_decoder": "ssopdet.decoder.Decoder",
    "layer_shape": "ssopdet.attention.LayerShape",
    "wmff": "ssopdet.wmff.WMFF",
    "learned_queries": "ssopdet.queries.LearnedQueries",
    "two_stage_queries": "ssopdet.queries.TwoStageQueries",
}

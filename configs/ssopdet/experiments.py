"""The rows of the paper's Tables 1-3, as changes to ssopdet/paper. Table 4 is `d2ext regions`."""

from typing import Any

_NO_WMFF = {"model.wmff": None, "mining.use": "single_scale"}
_NO_DCPL = {"method.dcpl": None}

_ROWS: dict[str, dict[str, Any]] = {
    "ow_detr_50": {**_NO_WMFF, **_NO_DCPL, "mining.use": "attention", "data.use_unlabeled": False},
    "ss_owformer_50": {**_NO_WMFF, **_NO_DCPL},
    "ss_owformer_wmff_50": _NO_DCPL,
    "ss_owformer_dcpl_50": _NO_WMFF,
    **{f"pine_{ratio}": {"data.train": f"pine_train_{ratio}"} for ratio in (25, 50, 75)},
    # With no momentum, the teacher is the current model.
    "pine_50_literal": {"filters.use": "literal", "teacher_update.momentum": 0.0},
}

EXPERIMENTS = {
    name: ("ssopdet/paper", changes | {"train.output_dir": f"output/{name}"})
    for name, changes in _ROWS.items()
}

import cv2
import numpy as np
from PIL import Image
from tiny import tiny_config

from d2ext.demo.scenes import paint_forest, write_scenes
from d2ext.engine.train import train
from d2ext.evaluation.model import evaluate_model
from d2ext.formats import load_dataset
from d2ext.inference.loading import load_model


def test_it_learns_dead_pines_and_doubts_a_kind_that_it_never_saw(tmp_path):
    seen, unseen = (
        write_scenes(tmp_path / str(seed), paint_forest, count=16, size=224, seed=seed)
        for seed in (0, 1)
    )
    overrides = [
        "data.known=[dead_pine]",
        "data.labeled=75%",
        "data.held_out=0.0",
        "model.backbone.bottom_up.name=test_resnet",
        "layer.channels=32",
        "alignment.use=off",
        "filters.tiers.low=0.3",
        "filters.tiers.high=0.5",
        "framing.crop=96",
        "dataloader.labeled=6",
        "optimizer.lr=3e-3",
        "train.max_iter=250",
    ]
    predictor = load_model(train(tiny_config("ssopdet", seen, tmp_path / "run", *overrides)))
    dataset = load_dataset(unseen)
    scores = evaluate_model(predictor, dataset)
    assert scores.summary["AP50"] > 70

    def known_score(path, center):
        found = predictor.predict(path, min_score=0.01)
        near = np.linalg.norm(found.polygons.mean(axis=1) - center, axis=1) < 10
        return found.scores[near & (found.names == "dead_pine")].max(initial=0)

    # In each scene, one pine is painted over with a gray roof, which no training scene has.
    pines, roofs = [], []
    for scene in dataset.scenes:
        for corners in scene.objects.polygons[scene.objects.names == "dead_pine"][:1]:
            pixels = np.array(Image.open(scene.image))
            cv2.fillPoly(pixels, [np.int32(corners)], (150, 150, 165))
            Image.fromarray(pixels).save(tmp_path / "roof.png")
            pines.append(known_score(scene.image, corners.mean(axis=0)))
            roofs.append(known_score(tmp_path / "roof.png", corners.mean(axis=0)))
    assert len(pines) > 10 and np.mean(roofs) < np.mean(pines) / 2

"""Whole runs on equal images whose hidden truth differs must end with equal weights."""

import shutil

import numpy as np
import pytest
from tiny import differences, tiny_config

from d2ext.engine.train import train
from d2ext.formats import dota
from d2ext.geometry.boxes import boxes_to_polygons
from d2ext.records import Kind, Objects


def run(coast, folder, kind, box, box_if_unlabeled=None):
    data = shutil.copytree(coast, folder / "data")
    for index, path in enumerate(sorted((data / "labelTxt").iterdir())):
        shape = box_if_unlabeled if box_if_unlabeled and index >= 6 else box
        polygons = boxes_to_polygons(np.array([[60.5, 64.5, *shape]]))
        dota.write_objects(
            Objects(polygons, np.array(["boat"]), np.array([Kind.RBOX]), np.array([False])), path
        )
    (folder / "labeled.txt").write_text("\n".join(f"{index:03d}.png" for index in range(6)))
    overrides = [f"data.label_kind={kind}", f"data.labeled={folder / 'labeled.txt'}"]
    train(tiny_config("pwood", data, folder / "run", "train.max_iter=4", *overrides))
    return folder / "run"


# A 3-4-5 triangle puts the corners on whole numbers, so that no rounding tells the files apart.
TURN = np.degrees(np.arctan2(3, 4))


@pytest.mark.parametrize(
    ("kind", "other", "hidden"),
    [
        ("hbox", (40, 10, -TURN), True),
        ("point", (20, 20, TURN), True),
        ("rbox", (40, 10, -TURN), False),
    ],
)
def test_only_what_the_label_kind_shows_reaches_the_weights(coast, tmp_path, kind, other, hidden):
    first = run(coast, tmp_path / "a", kind, (40, 10, TURN))
    second = run(coast, tmp_path / "b", kind, other)
    assert (differences(first, second) == []) == hidden


def test_the_labels_of_unlabeled_images_change_nothing(coast, tmp_path):
    first = run(coast, tmp_path / "a", "rbox", (40, 10, TURN))
    second = run(coast, tmp_path / "b", "rbox", (40, 10, TURN), box_if_unlabeled=(90, 50, 5))
    assert differences(first, second) == []

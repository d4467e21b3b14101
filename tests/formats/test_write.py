import tempfile
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pycocotools.coco import COCO

from d2ext.errors import InputError
from d2ext.formats import load_dataset, write_dataset
from d2ext.formats.shapes import kinds_of
from d2ext.geometry.boxes import boxes_to_polygons, upright
from d2ext.records import Dataset, Objects, Scene

FORMATS = ["dota", "coco", "voc", "yolo", "yolo-obb"]
MIXED = "83 31 123 61 117 69 77 39 ship 1\n20 10 60 10 60 30 20 30 松树 0\n5 6 5 6 5 6 5 6 松树 0\n"

sides = st.floats(2, 80)
boxes = st.tuples(st.floats(0, 200), st.floats(0, 100), sides, sides, st.floats(-180, 180))
names = st.sampled_from(["ship", "松树", "<b>&amp", "no", "007", "#1", "a:'b\"", "=1+1"])


@pytest.fixture
def dataset(folder):
    images = dict.fromkeys(["a.jpg", "empty.png", "unlabeled.png"])
    return load_dataset(folder({**images, "a.txt": MIXED, "empty.txt": ""}))


@pytest.mark.parametrize("to", FORMATS)
@settings(max_examples=20)
@given(rows=st.lists(st.tuples(boxes, names), min_size=1, max_size=5))
def test_round_trips_keep_names_and_half_a_pixel(to, rows):
    polygons = boxes_to_polygons(np.array([box for box, _ in rows]))
    labels = np.array([name for _, name in rows])
    objects = Objects(polygons, labels, kinds_of(polygons), np.zeros(len(rows), bool))
    with tempfile.TemporaryDirectory() as scratch:
        image, out = Path(scratch, "样地 1.png"), Path(scratch, "out")
        Image.new("L", (200, 100)).save(image)
        write_dataset(Dataset((Scene(image.stem, image, objects),), (), "dota"), out, to)
        (scene,) = load_dataset(out).scenes
    expected = upright(polygons) if to in ("voc", "yolo") else polygons
    gaps = np.abs(scene.objects.polygons[:, :, None] - expected[:, None]).max(axis=3).min(axis=1)
    assert gaps.max() <= (0.5 if to == "voc" else 0.02)
    assert (scene.name, scene.objects.names.tolist()) == ("样地 1", labels.tolist())


@pytest.mark.parametrize("to", FORMATS)
def test_states_and_kinds_survive_or_their_loss_is_noted(dataset, tmp_path, to):
    notes = " ".join(write_dataset(dataset, tmp_path / "out", to))
    full, empty, unlabeled = load_dataset(tmp_path / "out").scenes
    assert (len(empty.objects), unlabeled.objects) == (0, None)
    loses_angles, loses_marks = to in ("voc", "yolo"), to.startswith("yolo")
    assert full.objects.kinds.tolist() == [1 if loses_angles else 2, 1, 0]
    assert full.objects.difficult.tolist() == [not loses_marks, False, False]
    assert ("1 turned box became upright" in notes) == loses_angles
    assert ("difficult" in notes) == loses_marks


def test_pycocotools_reads_the_coco(dataset, tmp_path):
    write_dataset(dataset, tmp_path / "out", "coco")
    coco = COCO(tmp_path / "out/annotations.json")
    assert [image["file_name"] for image in coco.imgs.values()] == ["a.jpg", "empty.png"]
    (ship,) = coco.loadAnns(coco.getAnnIds(catIds=coco.getCatIds(catNms=["ship"])))
    assert (ship["bbox"], ship["area"]) == ([77, 31, 46, 38], 500)
    assert coco.annToMask(ship).sum() == pytest.approx(500, abs=10)


def test_voc_has_what_labelimg_reads(dataset, tmp_path):
    write_dataset(dataset, tmp_path / "out", "voc")
    root = ElementTree.parse(tmp_path / "out/Annotations/a.xml").getroot()
    assert (root.findtext("filename"), root.findtext("size/width")) == ("a.jpg", "200")
    assert [int(corner.text) for corner in root.find("object/bndbox")] == [77, 31, 123, 69]


def test_names_cannot_leave_the_output_folder(tmp_path):
    scenes = tuple(Scene(name, None, Objects()) for name in ["../../x", "/x", "a/b", "A_b", ".."])
    write_dataset(Dataset(scenes, (), "coco"), tmp_path / "deep/out", "dota")
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {file.parent for file in files} == {tmp_path / "deep/out/labelTxt"}
    assert len({file.name.lower() for file in files}) == 5


def test_dota_classes_become_words_but_never_merge(folder, tmp_path):
    root = folder({"a.jpg": None, "x.csv": "x,y,label\n1,2,Dead Pine\n3,4,Dead-Pine"})
    with pytest.raises(InputError, match="would be one word"):
        write_dataset(load_dataset(root), tmp_path / "out", "dota")
    assert list(tmp_path.iterdir()) == [root]
    notes = write_dataset(load_dataset(root, rename={"Dead-Pine": "oak"}), tmp_path / "out", "dota")
    assert "'Dead Pine' is Dead-Pine" in notes[0]


def test_yolo_needs_the_images(folder, tmp_path):
    with pytest.raises(InputError, match="--images"):
        write_dataset(load_dataset(folder({"a.txt": MIXED})), tmp_path / "out", "yolo")

import json
import pickle

import numpy as np
import pytest
import shapely
from detectron2.data import DatasetCatalog, MetadataCatalog, detection_utils
from detectron2.data.datasets import register_coco_instances
from detectron2.structures import BoxMode
from miniature import make_dota, make_pine
from PIL import Image

from d2ext.data.catalog import from_dicts, register_builtin, to_dicts
from d2ext.data.sources import load_source
from d2ext.errors import InputError
from d2ext.records import Dataset, Kind, Objects, Origin, Scene


@pytest.fixture
def name():
    yield "users_own"
    DatasetCatalog.pop("users_own", None)
    MetadataCatalog.pop("users_own", None)


def register(name, box, mode, category=0):
    annotation = {"bbox": box, "bbox_mode": mode, "category_id": category}
    record = {"file_name": "a.png", "width": 100, "height": 200, "annotations": [annotation]}
    DatasetCatalog.register(name, lambda: [record, {"file_name": "b.png"}])
    MetadataCatalog.get(name).thing_classes = ["tree"]


@pytest.mark.parametrize(
    ("box", "mode", "kind"),
    [
        ([10, 20, 50, 40], BoxMode.XYXY_ABS, Kind.HBOX),
        ([10, 20, 40, 20], 1, Kind.HBOX),
        ([0.1, 0.1, 0.5, 0.2], BoxMode.XYXY_REL, Kind.HBOX),
        ([0.1, 0.1, 0.4, 0.1], BoxMode.XYWH_REL, Kind.HBOX),
        ([30, 30, 20, 40, 90], BoxMode.XYWHA_ABS, Kind.RBOX),
    ],
)
def test_a_users_data_set_in_any_box_mode(name, box, mode, kind):
    register(name, box, mode)
    first, second = load_source(name).scenes
    corners = {tuple(corner) for corner in first.objects.polygons[0].round(6).tolist()}
    assert corners == {(10, 20), (50, 20), (50, 40), (10, 40)}
    assert (first.name, first.objects.names[0], first.objects.kinds[0]) == ("a", "tree", kind)
    assert second.objects is None


def test_a_class_out_of_range_is_explained(name):
    register(name, [0, 0, 1, 1], BoxMode.XYXY_ABS, category=1)
    with pytest.raises(InputError, match=r"users_own: a\.png has the category_id 1"):
        load_source(name)


def test_coco_registered_by_detectron2(name, tmp_path):
    content = {
        "images": [{"id": 4, "file_name": "a.png", "width": 9, "height": 9}],
        "categories": [{"id": 7, "name": "tree"}],
        "annotations": [{"id": 1, "image_id": 4, "category_id": 7, "bbox": [1, 2, 3, 4]}],
    }
    (tmp_path / "coco.json").write_text(json.dumps(content))
    register_coco_instances(name, {}, str(tmp_path / "coco.json"), str(tmp_path))
    dataset = load_source(name)
    assert dataset.classes == ("tree",)
    assert dataset.scenes[0].objects.polygons[0, 2].tolist() == [4, 6]


def test_records_survive_the_dicts(tmp_path):
    for stem in "abc":
        Image.new("RGB", (30, 20)).save(tmp_path / f"{stem}.png")
    polygons = np.array([[[0, 4], [4, 0], [12, 8], [8, 12]], [[5, 5]] * 4], float)
    objects = Objects(polygons, np.array(["y", "x"]), np.array([2, 0]), np.array([True, False]))
    area, origin = shapely.box(0, 0, 15, 15), Origin("big", 3, 4, 0.5)
    scenes = (
        Scene("a", tmp_path / "a.png", objects, labeled_area=area, origin=origin),
        Scene("b", tmp_path / "b.png", Objects()),
        Scene("c", tmp_path / "c.png"),
    )
    records = json.loads(json.dumps(to_dicts(Dataset(scenes, ("x", "y"), "dota"))))
    assert (records[0]["width"], records[0]["height"]) == (30, 20)
    assert records[0]["annotations"][0]["bbox"] == pytest.approx([6, 6, 128**0.5, 32**0.5, -45])
    full, empty, bare = from_dicts(records, ("x", "y")).scenes
    for column in ("polygons", "names", "kinds", "difficult"):
        np.testing.assert_array_equal(getattr(full.objects, column), getattr(objects, column))
    assert (full.origin, full.labeled_area) == (origin, area)
    assert (len(empty.objects), bare.objects) == (0, None)


def test_detectron2_reads_the_builtin_sets_from_the_root_of_the_moment(tmp_path, monkeypatch):
    register_builtin()
    assert MetadataCatalog.get("dota_v15_train").thing_classes[-1] == "container-crane"
    make_dota(tmp_path)
    make_pine(tmp_path)
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path))

    record = pickle.loads(pickle.dumps(DatasetCatalog.get("dota_v15_train")))[0]
    image = detection_utils.read_image(record["file_name"])
    detection_utils.check_image_size(record, image)
    rotated = detection_utils.annotations_to_instances_rotated(record["annotations"], (256, 1024))
    assert rotated.gt_classes.tolist() == [0, 6, 12, 0]

    record = next(each for each in DatasetCatalog.get("pine_train") if each["annotations"])
    assert len(detection_utils.annotations_to_instances(record["annotations"], (256, 600))) == 4
    assert MetadataCatalog.get("pine_train").thing_classes == ["bare_soil", "dead_pine"]
    assert len(load_source("pine_only_east").scenes) == 6
    assert load_source("dota_v15_train_10").notes


def test_unknown_sources():
    with pytest.raises(InputError, match="Did you mean dota_v15_train"):
        load_source("dota_v15_trian")
    with pytest.raises(InputError, match="no such file or folder"):
        load_source("no/such/folder")

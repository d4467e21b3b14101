import json

import pytest
from PIL import Image

from d2ext.cli import main
from d2ext.data.sources import load_source


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    Image.new("RGB", (200, 100)).save(tmp_path / "data/a.png")
    (tmp_path / "data/a.txt").write_text("83 31 123 61 117 69 77 39 ship 0\n")
    return tmp_path / "data"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_convert_says_what_is_lost_and_leaves_the_input(data, tmp_path, capsys):
    before, out = contents(data), tmp_path / "out"
    assert main(["convert", str(data), str(out), "--to", "yolo", "--rename", "ship=boat"]) == 0
    assert "yolo holds no angles" in capsys.readouterr().err
    assert (out / "labels/a.txt").read_text() == "0 0.5 0.5 0.23 0.38\n"
    assert "0: boat" in (out / "data.yaml").read_text()
    assert contents(out)["a.png"] == before["a.png"]
    assert contents(data) == before


def test_labels_only(data, tmp_path):
    assert main(["convert", str(data), str(tmp_path / "out"), "--to=dota", "--labels-only"]) == 0
    assert contents(tmp_path / "out") == {"a.txt": (data / "a.txt").read_bytes()}


def test_existing_output_is_kept(data, capsys):
    before = contents(data)
    assert main(["convert", str(data), str(data), "--to", "voc"]) == 1
    assert "already exists" in capsys.readouterr().err
    assert contents(data) == before


def test_images_without_labels_are_refused(data, tmp_path, capsys):
    assert main(["convert", str(data / "a.png"), str(tmp_path / "out"), "--to", "voc"]) == 1
    assert "no labels to convert" in capsys.readouterr().err


@pytest.mark.parametrize("to", ["coco", "voc"])
def test_converted_tiles_stay_with_their_scene(data, tmp_path, to):
    Image.new("RGB", (200, 100), "gray").save(data / "a.png")
    assert main(["tile", str(data), str(tmp_path / "tiles"), "--size=100", "--overlap=50"]) == 0
    assert main(["convert", str(tmp_path / "tiles"), str(tmp_path / "out"), "--to", to]) == 0
    assert [scene.group for scene in load_source(tmp_path / "out").scenes] == ["a"] * 3


def test_class_ids_are_shown_and_can_be_fixed(data, tmp_path, capsys):
    command = ["convert", str(data), str(tmp_path / "out"), "--to", "yolo", "--classes", "car"]
    assert main(command) == 1
    assert main([*command, "ship"]) == 0
    assert (tmp_path / "out/labels/a.txt").read_text().startswith("1 ")
    assert "Class ids: 0 car, 1 ship." in capsys.readouterr().out


def test_unlabeled_images_count_in_coco_ids_as_in_predictions(data, tmp_path):
    Image.new("RGB", (200, 100)).save(data / "0.png")
    assert main(["convert", str(data), str(tmp_path / "out"), "--to", "coco"]) == 0
    (image,) = json.loads((tmp_path / "out/annotations.json").read_text())["images"]
    assert (image["file_name"], image["id"]) == ("a.png", 2)

import pytest
from PIL import Image

from d2ext.cli import main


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

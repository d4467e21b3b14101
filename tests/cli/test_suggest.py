from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import rasterio
from inference.blobs import (
    EAST,
    NORTH,
    UTM,
    envelopes,
    forest,
    grid,
    write_tiff,
)
from PIL import Image

from d2ext.cli import main
from d2ext.data.sources import load_source

SURE, DOUBTFUL, WEAK, ODD = (255, 0, 0), (80, 0, 0), (60, 0, 0), (0, 0, 255)

pytestmark = pytest.mark.usefixtures("blob_predictor")


def strip(**cells):
    """A row of twelve 64 px cells. `c3=[color, ...]` paints boxes into the fourth."""
    boxes = [
        (int(cell[1:]) * 64 + 4 + 14 * i, 20, int(cell[1:]) * 64 + 14 + 14 * i, 40, color)
        for cell, colors in cells.items()
        for i, color in enumerate(colors)
    ]
    return forest(768, 64, boxes)


def suggest(image, output, *options):
    """Return the cells that were suggested, best first."""
    assert main(["suggest", "model", str(image), "--output", output, "--size", "64", *options]) == 0
    return [tile.origin.x // 64 for tile in load_source(output).scenes]


def test_doubtful_and_unknown_objects_go_before_sure_ones(capsys):
    pixels = strip(c0=[SURE] * 4, c3=[WEAK], c7=[DOUBTFUL] * 2, c11=[ODD])
    assert suggest(write_tiff(Path("a.tif"), pixels), "out") == [7, 11, 3]
    assert "doubts nothing on the other" in capsys.readouterr().out


def test_suggestions_spread_over_the_area():
    pixels = strip(c0=[DOUBTFUL] * 4, c1=[DOUBTFUL] * 3, c9=[DOUBTFUL] * 2)
    assert suggest(write_tiff(Path("a.tif"), pixels), "out", "--count", "2") == [0, 9]


def test_a_tile_keeps_its_place_and_has_drafts_beside_it():
    pixels = strip(c5=[DOUBTFUL, WEAK, ODD])
    suggest(write_tiff(Path("a.tif"), pixels), "out")
    (tile,) = load_source("out").scenes
    assert envelopes(tile.objects) == [(4, 20, 14, 40), (32, 20, 42, 40)]
    assert sorted(tile.objects.names) == ["tree", "unknown"]
    assert ElementTree.parse(tile.image.with_suffix(".xml")).findtext("filename") == tile.image.name
    assert np.array_equal(np.asarray(Image.open(tile.image)), pixels[:, 320:384])
    with rasterio.open(tile.image) as file:
        assert file.crs == UTM
        assert (file.bounds.left, file.bounds.top) == pytest.approx(
            (EAST + 32, NORTH), abs=1e-6, rel=0
        )


@pytest.mark.parametrize("suffix", [".tif", ".png"])
def test_a_second_round_leaves_out_the_first(suffix):
    pixels, image = strip(c2=[DOUBTFUL] * 2, c8=[DOUBTFUL]), Path(f"a{suffix}")
    write_tiff(image, pixels) if suffix == ".tif" else Image.fromarray(pixels).save(image)
    assert suggest(image, "one", "--count", "1") == [2]
    assert suggest(image, "two", "--exclude", "one") == [8]


def test_ground_in_two_mosaics_is_suggested_once():
    for name in "ab":
        write_tiff(Path(f"in/{name}.tif"), strip(c2=[DOUBTFUL] * 2, c8=[DOUBTFUL]))
    assert suggest("in", "out") == [2, 8]


@pytest.mark.parametrize("other_crs", [UTM, "+proj=tmerc +lon_0=117 +k=0.9996 +datum=WGS84"])
def test_only_the_same_ground_is_left_out_among_many_mosaics(other_crs):
    pixels = strip(c2=[DOUBTFUL] * 2, c8=[DOUBTFUL])
    write_tiff(Path("in/a.tif"), pixels)
    write_tiff(Path("in/far.tif"), strip(c5=[DOUBTFUL] * 3), transform=grid(north=NORTH + 1000))
    place = grid(east=EAST - 500_000 * (other_crs != UTM))
    write_tiff(Path("other/b.tif"), pixels, crs=other_crs, transform=place)
    Image.fromarray(strip(c11=[WEAK])).save("in/plain.png")
    assert suggest("other", "one", "--count", "1") == [2]
    assert suggest("in", "two", "--exclude", "one") == [5, 8, 11]
    Path("other/b.tif").rename("in/b.tif")
    assert sorted(suggest("in", "three")) == [2, 5, 8, 11]


def test_labeled_images_are_left_out(capsys):
    Path("in").mkdir()
    Image.fromarray(strip(c2=[DOUBTFUL])).save("in/a.png")
    Path("in/a.xml").write_text("<annotation></annotation>")
    assert main(["suggest", "model", "in", "--output", "out", "--exclude", "in"]) == 0
    assert "doubts nothing on the unlabeled" in capsys.readouterr().out
    assert not Path("out").exists()


def test_corrected_drafts_are_never_overwritten(capsys):
    suggest(write_tiff(Path("a.tif"), strip(c2=[DOUBTFUL])), "out")
    assert main(["suggest", "model", "a.tif", "--output", "out"]) == 1
    assert "out: already exists" in capsys.readouterr().err

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from d2ext.data.splits import hold_out, keep_labeled, leave_region_out, split_hash
from d2ext.errors import InputError
from d2ext.records import Objects, Origin, Scene


def scene(name, classes="a", group=None):
    count = len(classes or "")
    columns = np.array(list(classes or ""), str), np.zeros(count, int), np.zeros(count, bool)
    objects = None if classes is None else Objects(np.zeros((count, 4, 2)), *columns)
    origin = Origin(group, 0, 0) if group else None
    return Scene(name, Path(f"{name}.png"), objects, origin=origin)


def labeled(scenes):
    return {each.name for each in scenes if each.objects is not None}


def classes_of(scenes):
    return {name for each in scenes if each.objects for name in each.objects.names}


@pytest.mark.parametrize(
    ("total", "counts"), [(1411, [141, 282, 423]), (11725, [1172, 2345, 3518])]
)
def test_shares_are_nested_and_as_large_as_the_papers(total, counts):
    first = scene("0")
    scenes = [replace(first, name=str(index)) for index in range(total)]
    small, medium, large = (labeled(keep_labeled(scenes, f"{p}%", seed=3)) for p in (10, 20, 30))
    assert [len(small), len(medium), len(large)] == counts
    assert small < medium < large
    assert small == labeled(keep_labeled(scenes[::-1], "10%", seed=3))
    assert small != labeled(keep_labeled(scenes, "10%", seed=4))


def test_a_share_counts_labeled_groups_and_keeps_at_least_one():
    scenes = [scene(f"{group}{tile}", group=group) for group in "wxyz" for tile in range(3)]
    scenes += [scene(f"bare{index}", None) for index in range(20)]
    for spec, groups in [("50%", 2), ("0.1%", 1), (" 100 % ", 4)]:
        kept = labeled(keep_labeled(scenes, spec, seed=0))
        assert (len({name[0] for name in kept}), len(kept)) == (groups, 3 * groups)


def test_hidden_labels_leave_no_trace():
    extras = dict(label_file=Path("a.txt"), labeled_area=shapely.box(0, 0, 1, 1))
    result = keep_labeled([replace(scene(name), **extras) for name in "ab"], "50%", seed=0)
    (hidden,) = [each for each in result if each.objects is None]
    assert (hidden.label_file, hidden.labeled_area) == (None, None)


@pytest.mark.parametrize("spec", ["0%", "101%", "-5%", "nan%", "some%"])
def test_bad_shares_are_refused(spec):
    with pytest.raises(InputError, match="like 20%"):
        keep_labeled([scene("a")], spec, seed=0)


LISTED = [scene(name) for name in ("007", "a", "a.1", "east/b", "west/b", "样地 Ö")]
LISTED += [scene("tile1", group="big"), scene("tile2", group="big")]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\ufeff007.JPG\r\n\r\n  a  \r\n", {"007", "a"}),
        ("# chosen by hand\na.1\n", {"a.1"}),
        ("a.1.png", {"a.1"}),
        ('"C:\\data\\images\\a.png"\n./labels/007.txt', {"a", "007"}),
        ("/data/west/b.tif", {"west/b"}),
        ("样地 O\u0308.tif", {"样地 Ö"}),
        ("big.tif", {"tile1", "tile2"}),
        ("tile2.png", {"tile2"}),
    ],
)
def test_list_files_as_people_save_them(tmp_path, text, expected):
    (tmp_path / "list.txt").write_bytes(text.encode())
    assert labeled(keep_labeled(LISTED, str(tmp_path / "list.txt"), seed=0)) == expected


def test_json_list(tmp_path):
    (tmp_path / "list.json").write_text(json.dumps(["007.png", "a.png"]))
    assert labeled(keep_labeled(LISTED, str(tmp_path / "list.json"), seed=0)) == {"007", "a"}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("list.txt", b"a\n7\n", "1 of its 2 names match no image: '7'"),
        ("list.txt", b"b.png", "east/b, west/b"),
        ("list.txt", b"\n", "names no image"),
        ("list.txt", "a".encode("utf-16"), "UTF-8"),
        ("list.json", b'{"a": 1}', "not a list"),
        ("list.json", b'["a",', "not valid JSON"),
        ("other.txt", None, "no such list file"),
    ],
)
def test_bad_lists_are_explained(tmp_path, name, content, message):
    if content:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        keep_labeled(LISTED, str(tmp_path / name), seed=0)


def test_a_list_of_only_unlabeled_images_is_refused(tmp_path):
    (tmp_path / "list.txt").write_text("b")
    with pytest.raises(InputError, match="none of the listed"):
        keep_labeled([scene("a"), scene("b", None)], str(tmp_path / "list.txt"), seed=0)


def test_the_published_lists_are_read(real_data):
    files = sorted((real_data / "dota" / "split_lists").glob("dota_v1_*.json"))
    scenes = [scene(f"P{number:04}") for number in range(2806)]
    assert [len(labeled(keep_labeled(scenes, str(f), seed=0))) for f in files] == [141, 282, 423]


@given(
    st.lists(st.tuples(st.sampled_from("stuvwxyz"), st.none() | st.text("abc", max_size=2))),
    st.floats(0.05, 0.9),
    st.integers(0, 9),
)
def test_hold_out_keeps_groups_whole_and_both_parts_usable(rows, fraction, seed):
    scenes = [scene(str(i), classes, group) for i, (group, classes) in enumerate(rows)]
    scenes += [scene(group, "", group) for group in "stuvw"]
    scenes += [scene("one", "a", "m"), scene("two", "a", "n")]
    train, val = hold_out(scenes, fraction=fraction, at_most=None, seed=seed)
    assert not {each.group for each in train} & {each.group for each in val}
    assert labeled(train) | {each.name for each in val} == labeled(scenes)
    assert classes_of(val)
    assert classes_of(train) == classes_of(scenes)


def test_hold_out_sizes():
    scenes = [scene(str(index)) for index in range(100)]
    assert len(hold_out(scenes, fraction=0.2, at_most=50, seed=0)[1]) == 20
    assert len(hold_out(scenes, fraction=0.2, at_most=7, seed=0)[1]) == 7
    assert len(hold_out(scenes[:5], fraction=0.01, at_most=7, seed=0)[1]) == 1
    few = [*scenes[:4], scene("bare", None)]
    assert hold_out(few, fraction=0.5, at_most=7, seed=0) == (few, [])


def test_hold_out_gives_up_one_class_only_if_it_must():
    train, val = hold_out([scene(c, c) for c in "abcde"], fraction=0.5, at_most=9, seed=0)
    assert (len(train), len(val)) == (4, 1)
    lone = [scene("a"), *(scene(str(index), "") for index in range(9))]
    assert hold_out(lone, fraction=0.5, at_most=9, seed=0) == (lone, [])


def test_leave_region_out():
    scenes = [scene(f"{region}_{index}") for region in ("B1", "B2", "B3") for index in range(5)]

    def region_of(each):
        return each.name[:2]

    train, val, test = leave_region_out([*scenes, scene("B2_x", None)], region_of, "B2", seed=0)
    assert (len(train), len(val), test) == (6, 4, scenes[5:10])
    assert {region_of(each) for each in train + val} == {"B1", "B3"}
    with pytest.raises(InputError, match="B1, B2, B3"):
        leave_region_out(scenes, region_of, "B9", seed=0)
    with pytest.raises(InputError, match="another region"):
        leave_region_out(scenes[:5], region_of, "B1", seed=0)


def test_the_hash_sees_names_and_label_states_only():
    first, second = scene("a"), scene("b", None)
    reference = split_hash([first, second])
    assert reference == split_hash([second, replace(first, image=Path("/elsewhere/a.png"))])
    assert reference != split_hash([scene("a", None), scene("b")])
    assert reference != split_hash([first, scene("c", None)])

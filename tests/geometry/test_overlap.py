import numpy as np
import pytest
import shapely
import torch
from hypothesis import given
from hypothesis import strategies as st

from d2ext.geometry import nms
from d2ext.geometry.boxes import boxes_to_polygons
from d2ext.geometry.iou import paired_iou, pairwise_iou
from d2ext.geometry.nms import polygon_nms

coordinate = st.floats(-60, 60) | st.integers(-20, 20)
side = st.floats(0.5, 120) | st.integers(1, 40)
angle = st.floats(-360, 360) | st.sampled_from([0, 45, 90, -90, 180, 1e-7])
box = st.tuples(coordinate, coordinate, side, side, angle)


def polygons(*boxes):
    return boxes_to_polygons(np.array(boxes, float).reshape(-1, 5))


def shapely_iou(a, b):
    a, b = shapely.polygons(a), shapely.polygons(b)
    # Snap rounding keeps the oracle itself right on nearly coincident edges.
    shared = shapely.area(shapely.intersection(a, b, grid_size=1e-9))
    return shared / (shapely.area(a) + shapely.area(b) - shared)


def crowd(count, extent, seed=0):
    rng = np.random.default_rng(seed)
    boxes = rng.uniform([0, 0, 5, 5, -90], [extent, extent, 60, 25, 90], (count, 5))
    return boxes_to_polygons(boxes), rng.random(count), rng.integers(0, 3, count)


@given(box, box, st.sampled_from([0, 60_000]))
def test_iou_agrees_with_shapely(a, b, offset):
    a, b = polygons(a), polygons(b)
    assert paired_iou(a + offset, b + offset) == pytest.approx(shapely_iou(a, b), abs=1e-6)


@given(box, st.floats(0, 1e-5))
def test_twins_overlap_fully(a, jitter):
    cx, cy, w, h, degrees = a
    twins = polygons((cx + jitter, cy, h, w, degrees + 90), (cx, cy, w, h, degrees + 180 + jitter))
    assert paired_iou(polygons(a, a), twins) == pytest.approx(1, abs=1e-3)


def test_concave_quadrilaterals_in_either_winding_agree_with_shapely():
    corners = np.random.default_rng(0).uniform(0, 50, (2, 4000, 4, 2))
    a, b = corners[:, shapely.is_valid(shapely.polygons(corners)).all(axis=0)]
    assert len(a) > 500
    np.testing.assert_allclose(paired_iou(a, b), shapely_iou(a, b), atol=1e-6)


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ((0, 0, 69, 112, 45), (48.790367, -48.790367, 69, 112, 45), 0),
        ((0, 0, 6, 133, -79), (0, 0, 10, 133, -79), 0.6),
        ((0, 0, 51, 60, 65), (0, 0, 60, 51, 155), 1),
        ((929.1288, 524.6673, 266.0552, 48.6594, -63.3747), (929.1288, 524.6673, 48.6594, 266.0552, 26.6253), 1),  # noqa: E501
        ((0.5, 0.5, 0.002, 0.002, 0), (0.503, 0.5, 0.002, 0.002, 0), 0),
        ((0, 0, 10, 10, 0), (500, 500, 1e-6, 1e-6, 0), 0),
        ((0, 0, 0, 0, 0), (0, 0, 0, 0, 0), 0),
        ((0, 0, 2, 2, 0), (0, 0, 2, 2, 45), 2**-0.5),
    ],
)  # fmt: skip
def test_pairs_that_detectron2_gets_wrong(a, b, expected, device):
    a, b = (boxes_to_polygons(torch.tensor([x], device=device).float()) for x in (a, b))
    assert paired_iou(a, b).item() == pytest.approx(expected, abs=1e-4)


def test_gradient_matches_finite_differences():
    a = torch.tensor([[1, 2, 30, 12, 20.0], [0, 0, 9, 8, -70]]).double().requires_grad_()
    b = polygons((3, 1, 25, 14, 41), (1, 1, 20, 5, 10))
    assert torch.autograd.gradcheck(lambda a: paired_iou(boxes_to_polygons(a), torch.tensor(b)), a)


def test_pairwise_iou_on_tensors(device):
    a, b = crowd(40, 200)[0], crowd(30, 200, seed=1)[0]
    result = pairwise_iou(torch.tensor(a, device=device), torch.tensor(b, device=device))
    np.testing.assert_allclose(result.cpu(), shapely_iou(a[:, None], b[None]), atol=1e-6)
    assert pairwise_iou(a[:0], b).shape == (0, 30)


@pytest.mark.parametrize("threshold", [0.1, 0.5])
def test_nms_equals_the_greedy_definition(threshold, device):
    shapes, scores, groups = crowd(700, 250)
    expected = []
    for i in np.argsort(-scores):
        rivals = [j for j in expected if groups[j] == groups[i]]
        if not (shapely_iou(shapes[[i]], shapes[rivals]) > threshold).any():
            expected.append(i)
    shapes, scores, groups = (torch.tensor(x, device=device) for x in (shapes, scores, groups))
    assert polygon_nms(shapes, scores, threshold, groups).tolist() == expected


def test_nms_keeps_neighbors_that_share_an_edge_and_refuses_threshold_zero():
    shapes = polygons((0, 0, 69, 112, 45), (48.790367, -48.790367, 69, 112, 45))
    assert polygon_nms(shapes, np.array([0.5, 0.9]), 0.01).tolist() == [1, 0]
    assert polygon_nms(shapes[:0], np.zeros(0), 0.1).tolist() == []
    with pytest.raises(ValueError, match="above 0"):
        polygon_nms(shapes, np.ones(2), 0)


@pytest.mark.parametrize("extent", [1, 20_000], ids=["one pile", "sparse"])
def test_nms_compares_a_linear_number_of_pairs(extent, monkeypatch):
    compared = []
    monkeypatch.setattr(nms, "paired_iou", lambda a, b: compared.append(len(a)) or paired_iou(a, b))
    shapes, scores, _ = crowd(20_000, extent)
    polygon_nms(shapes, scores, 0.1)
    assert 0 < sum(compared) < 5 * len(shapes)

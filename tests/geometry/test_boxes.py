import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from d2ext.geometry.boxes import boxes_to_polygons, polygons_to_boxes, signed_areas


def test_positive_angles_turn_counter_clockwise_on_screen():
    corners = boxes_to_polygons(np.array([10.0, 20, 8, 2, 90]))
    np.testing.assert_allclose(corners, [[9, 24], [9, 16], [11, 16], [11, 24]])
    assert signed_areas(corners) == pytest.approx(16)


@pytest.mark.parametrize("size", [(80, 20), (30, 30)])
@pytest.mark.parametrize("angle", [0, 45, -45, 90, -90, 20])
def test_corners_survive_a_round_trip_in_all_eight_orders(size, angle):
    corners = boxes_to_polygons(np.array([100.0, 50, *size, angle]))
    orders = np.stack([np.roll(c, k, axis=0) for c in (corners, corners[::-1]) for k in range(4)])
    boxes = polygons_to_boxes(orders)
    np.testing.assert_allclose(boxes[:, :4], [[100, 50, *size]] * 8)
    distances = np.linalg.norm(boxes_to_polygons(boxes)[:, :, None] - corners, axis=-1)
    assert distances.min(axis=1).max() < 1e-9


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 99)), min_size=4, max_size=4))
def test_the_box_is_the_smallest_around_any_four_points(points):
    (box,) = polygons_to_boxes(np.array([points], float))
    assert box[2] * box[3] == pytest.approx(
        shapely.oriented_envelope(shapely.multipoints(points)).area, abs=1e-6
    )
    assert box[2] >= box[3]
    assert polygons_to_boxes(np.zeros((0, 4, 2))).shape == (0, 5)

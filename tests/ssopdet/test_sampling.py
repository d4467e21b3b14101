import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ssopdet.sampling import by_grid_sample, by_sparse_product

sides = st.integers(1, 5)


def inputs(shapes, heads, points, seed):
    generator = torch.Generator().manual_seed(seed)
    layout = (2, 3, heads, len(shapes), points)
    values = torch.randn(2, sum(h * w for h, w in shapes), heads, 4, generator=generator)
    locations = torch.rand(*layout, 2, generator=generator) * 3 - 1  # many fall outside
    return values, locations, torch.rand(layout, generator=generator)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.tuples(sides, sides), min_size=1, max_size=3), sides, sides, st.integers(0, 99))
def test_the_sparse_product_has_the_values_and_gradients_of_grid_sample(
    shapes, heads, points, seed
):
    tensors = [x.double().requires_grad_() for x in inputs(shapes, heads, points, seed)]
    results = []
    for function in (by_sparse_product, by_grid_sample):
        sums = function(tensors[0], tuple(shapes), *tensors[1:])
        results.append([sums, *torch.autograd.grad(sums.sin().sum(), tensors)])
    torch.testing.assert_close(*results)


def test_a_location_that_is_not_a_number_spoils_only_its_own_sum():
    values, locations, weights = inputs([(3, 4)], heads=1, points=2, seed=0)
    locations[0, 1, 0, 0, 0] = torch.nan
    locations[1, 2, 0, 0, 0] = torch.inf
    spoiled = by_sparse_product(values, ((3, 4),), locations, weights).isnan().any(dim=2)
    assert spoiled.tolist() == [[False, True, False], [False, False, False]]

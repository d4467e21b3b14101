import numpy as np
import pytest
import torch
from sklearn.mixture import GaussianMixture

from pwood.cpf import FixedThreshold, MixtureFilter, PositivePeakFilter, fit_mixture


def teacher_scores():
    rng = np.random.default_rng(0)
    groups = [[rng.beta(1, 300, 3000 - n), rng.beta(3, 9, n)] for n in (5, 40, 150, 420, 1500)]
    return np.stack([np.concatenate(group) for group in groups])


def reference(scores):
    return GaussianMixture(
        2,
        weights_init=[0.5, 0.5],
        means_init=[[scores.min()], [scores.max()]],
        precisions_init=np.ones((2, 1, 1)),
    ).fit(scores[:, None])


def test_batched_em_and_both_rules_agree_with_scikit_learn(device):
    scores = teacher_scores()
    batch = torch.tensor(scores, dtype=torch.float, device=device)
    mixture = fit_mixture(batch)
    authors, eq6 = MixtureFilter()(batch), PositivePeakFilter()(batch)
    models = [reference(row) for row in scores]
    assert len({model.n_iter_ for model in models}) > 1  # the groups stop at different steps
    for i, (row, model) in enumerate(zip(scores, models, strict=True)):
        np.testing.assert_allclose(mixture.means[i].cpu(), model.means_, rtol=2e-3)
        np.testing.assert_allclose(mixture.variances[i].cpu(), model.covariances_[:, 0], rtol=2e-3)
        positive = row[model.predict(row[:, None]) == 1]
        densest = positive[model.score_samples(positive[:, None]).argmax()]
        assert authors[i].item() == pytest.approx(densest, abs=2e-3)
        nearest = positive[np.abs(positive - model.means_[1]).argmin()]
        assert eq6[i].item() == pytest.approx(nearest, abs=2e-3)
    assert (eq6 > 3 * authors).any()


@pytest.mark.parametrize("scores", [[], [0.7], [0.3] * 50, [0.0] * 50])
@pytest.mark.parametrize("rule", [MixtureFilter(0.02), PositivePeakFilter(0.02), FixedThreshold()])
def test_scores_without_two_components_give_the_fallback(scores, rule):
    assert rule(torch.tensor([scores, scores])).tolist() == pytest.approx([0.02, 0.02])

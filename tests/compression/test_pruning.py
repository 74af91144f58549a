import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ovbench.compression.prune import admm, masks, sparsegpt
from ovbench.compression.recipe.schema import Prune


def saliency(rows, columns, seed):
    return torch.rand(rows, columns, generator=torch.Generator().manual_seed(seed)) ** 3


@given(st.integers(1, 70), st.integers(1, 70), st.floats(0.05, 0.95), st.integers(0, 99))
def test_windowed_mask_meets_its_rate_with_whole_steps(rows, columns, sparsity, seed):
    scores = saliency(rows, columns, seed)
    keep = masks.keep_windowed(scores, sparsity)
    assert (1 - sparsity) * keep.numel() - 65 <= keep.sum() <= (1 - sparsity) * keep.numel() + 1e-3
    for top in range(0, rows, 16):
        for left in range(0, columns, 16):
            tile, values = keep[top : top + 16, left : left + 16], scores[top : top + 16, left : left + 16]
            (count,) = set(tile.sum(1).tolist())
            assert count % 4 == 0 or count == tile.shape[1]
            assert ((values.argsort(1, descending=True).argsort(1) < count) == tile).all()


def test_windowed_mask_spends_its_steps_where_the_saliency_is():
    scores = saliency(16, 64, 0)
    scores[:, 16:32] += 100
    assert masks.keep_windowed(scores, 0.75).sum(0).tolist() == [0] * 16 + [16] * 16 + [0] * 32


@given(st.sampled_from([(2, 4), (1, 4), (4, 8), (2, 3)]), st.integers(0, 99))
def test_n_of_m_keeps_the_best_of_each_run(pattern, seed):
    n, m = pattern
    scores = saliency(5, 24, seed)
    keep = masks.keep_n_of_m(scores, n, m)
    assert torch.equal(scores[keep].reshape(-1, n).sort().values, scores.reshape(-1, m).sort().values[:, -n:])


def correlated_inputs(columns):
    torch.manual_seed(0)
    return torch.randn(2000, 24) @ torch.randn(24, columns) + 0.5 * torch.randn(2000, columns)


def test_inverse_factor_is_the_cholesky_factor_of_the_damped_inverse():
    x = correlated_inputs(40).double()
    hessian = (x.t() @ x).numpy().copy()
    expected = np.linalg.cholesky(np.linalg.inv(hessian + 0.01 * hessian.diagonal().mean() * np.eye(40))).T
    np.testing.assert_allclose(sparsegpt.inverse_factor(x.t() @ x, 0.01), expected, atol=1e-10)


def by_admm(weights, x, settings):
    return admm.prune_matrix(weights, admm.solver_for(x.t() @ x, settings.damping, len(x)), settings)


def by_sparsegpt(weights, x, settings):
    return sparsegpt.prune_matrix(weights, sparsegpt.inverse_factor(x.t() @ x, 0.01), settings)


@pytest.mark.parametrize(
    "settings", [Prune(sparsity=0.6), Prune(sparsity=0.6, pattern="unstructured"), Prune(pattern="2:4")]
)
def test_admm_beats_sparsegpt_and_that_magnitude_on_the_layers_output(settings):
    x, weights = correlated_inputs(200), torch.randn(48, 200)
    by_magnitude = weights * masks.keep_mask(weights.abs(), settings)
    pruned = [by_admm(weights, x, settings), by_sparsegpt(weights, x, settings), by_magnitude]
    assert all((matrix == 0).float().mean() >= settings.sparsity - 1e-6 for matrix in pruned)
    errors = [(x @ (matrix - weights).t()).norm() for matrix in pruned]
    assert errors[0] < errors[1] < 0.6 * errors[2]


def test_admm_comes_near_the_best_weights_for_its_mask():
    x, weights = correlated_inputs(64).double(), torch.randn(16, 64).double()
    pruned = by_admm(weights, x, Prune(sparsity=0.5))
    hessian = (x.t() @ x).numpy()
    hessian = hessian + 0.1 * np.diag(hessian.diagonal())
    for dense, row in zip(weights.numpy(), pruned.numpy(), strict=True):
        kept, best = row != 0, np.zeros(64)
        best[kept] = np.linalg.solve(hessian[np.ix_(kept, kept)], hessian[kept] @ dense)
        assert (row - dense) @ hessian @ (row - dense) < 1.1 * (best - dense) @ hessian @ (best - dense)


def test_few_tokens_for_the_width_give_the_inverse_along_the_main_directions():
    x = correlated_inputs(400)[:640].double()
    solver = admm.solver_for(x.t() @ x, 0.1, len(x))
    assert [tuple(factor.shape) for factor in solver.factors] == [(400, 40), (40, 400)]
    scaled = (x / x.norm(dim=0)).numpy()
    exact = np.linalg.inv(scaled.T @ scaled + 1.1 * np.eye(400))
    found = (solver.diagonal.diag() + solver.factors[0] @ solver.factors[1]).numpy()
    assert np.linalg.norm(found - exact) < 0.02 * np.linalg.norm(exact)
    assert np.linalg.norm(np.diag(exact.diagonal()) - exact) > 0.2 * np.linalg.norm(exact)


def test_ties_do_not_change_how_many_weights_a_mask_keeps():
    assert (masks.keep_n_of_m(torch.zeros(3, 8), 2, 4).reshape(-1, 4).sum(1) == 2).all()
    assert masks.keep_windowed(torch.ones(32, 32), 0.75).sum() == 256


@pytest.mark.parametrize("prune", [by_admm, by_sparsegpt])
def test_zeros_are_never_filled_and_silent_inputs_do_no_harm(prune):
    x, weights = correlated_inputs(200), torch.randn(48, 200)
    weights[torch.rand(48, 200) < 0.5] = 0
    x[:, 7] = 0
    pruned = prune(weights, x, Prune(sparsity=0.6))
    assert (pruned[weights == 0] == 0).all()
    assert pruned.abs().max() < 3 * weights.abs().max()

"""`remove_directions` with directions of awkward lengths and numbers."""

import pytest
import torch

import mechfourier as mf
from tests import tiny


def removed(directions, x):
    ((_, hook),) = mf.remove_directions(directions, sites="mlp", layers=1, positions="all").hooks(tiny.loaded("gpt2"))
    return hook(x[None], hook=None)[0]


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize("second", [[0, 1e-6], [0, 1e-30], [1, 1e-6]], ids=["short", "tiny", "nearly parallel"])
def test_every_direction_is_removed_however_short(second, trained):
    directions, x = torch.zeros(3, 64), torch.randn(4, 64, generator=torch.Generator().manual_seed(0))
    directions[0, 0], directions[1, :2] = 1, torch.tensor(second)
    wanted = x.index_fill(1, torch.tensor([0, 1]), 0)
    torch.testing.assert_close(removed(directions.requires_grad_(trained), x), wanted, atol=1e-5, rtol=0)


def test_the_gradient_of_trained_directions_is_that_of_the_projection():
    generator = torch.Generator().manual_seed(0)
    directions, x = torch.randn(2, 64, generator=generator).requires_grad_(), torch.randn(4, 64, generator=generator)
    slow = x - x @ directions.T @ torch.linalg.solve(directions @ directions.T, directions)
    ours, wanted = (torch.autograd.grad(y.square().sum(), directions)[0] for y in (removed(directions, x), slow))
    torch.testing.assert_close(ours, wanted, atol=1e-4, rtol=1e-3)


def test_far_more_directions_than_dimensions_need_no_square_matrix_of_their_own():
    generator = torch.Generator().manual_seed(0)
    directions, x = torch.zeros(50_000, 64), torch.randn(4, 64, generator=generator)
    directions[:, :5] = torch.randn(50_000, 5, generator=generator)
    torch.testing.assert_close(removed(directions, x), x.index_fill(1, torch.arange(5), 0), atol=1e-5, rtol=0)

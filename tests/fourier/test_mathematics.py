import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize

from mechfourier.core.projection import (
    LowRankMap,
    holding,
    null_projection,
    random_projection,
    randomly_placed,
    span,
    sparing,
    turned,
)
from mechfourier.fourier.transform import band_limited, component_rows, transform, waves

seeded = settings(derandomize=True, deadline=None, max_examples=25, database=None)


def noise(*shape, seed=0):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def slow_basis(size, convention):
    """F without its constant row, as [component, (cos, sin), number], written out from the definitions."""
    cycle = size - (convention == "paper")
    rows = torch.zeros(cycle // 2, 2, size, dtype=torch.float64)
    for k in range(1, cycle // 2 + 1):
        scale = math.sqrt((1 if 2 * k == cycle and convention == "exact" else 2) / cycle)
        for n in range(size):
            rows[k - 1, 0, n] = scale * math.cos(2 * math.pi * k * n / cycle)
            rows[k - 1, 1, n] = scale * math.sin(2 * math.pi * k * n / cycle)
    return rows


@seeded
@given(st.integers(3, 60), st.sampled_from(["exact", "paper"]))
def test_the_transform_is_the_basis_written_out(size, convention):
    signal = noise(size, seed=size)
    cos, sin = (slow_basis(size, convention) @ signal).T
    torch.testing.assert_close(transform(signal, convention), torch.complex(cos, -sin))


@seeded
@given(st.integers(2, 200))
def test_the_exact_basis_keeps_length_ignores_a_constant_and_inverts(size):
    signal = noise(size, seed=size)
    centred, coefficients = signal - signal.mean(), transform(signal + 7)
    torch.testing.assert_close(coefficients.norm(), centred.norm())
    torch.testing.assert_close(waves(coefficients, size).sum(0), centred)
    torch.testing.assert_close(band_limited(signal, [1]), waves(coefficients, size)[0])


@pytest.mark.parametrize("constraints", [3, 9])
def test_a_projection_solves_the_constrained_least_squares(constraints):
    rows, x = noise(constraints, 12), noise(12, seed=1)
    condition = {"type": "eq", "fun": lambda y: rows.numpy() @ y}
    slow = minimize(lambda y: np.square(y - x.numpy()).sum(), np.zeros(12), constraints=condition, tol=1e-12).x
    project = null_projection(rows)
    assert project(x).numpy() == pytest.approx(slow, abs=1e-5)
    assert project.reads.shape[1] == 3  # The thinner factor either way.


def test_a_holding_projection_solves_its_constrained_least_squares():
    rows, held, x = noise(2, 12), noise(5, 12, seed=2), noise(12, seed=1)
    conditions = [
        {"type": "eq", "fun": lambda y: rows.numpy() @ y},
        {"type": "eq", "fun": lambda y: held.numpy() @ (y - x.numpy())},
    ]
    slow = minimize(lambda y: np.square(y - x.numpy()).sum(), np.zeros(12), constraints=conditions, tol=1e-12).x
    assert LowRankMap(rows.T, holding(rows, held))(x).numpy() == pytest.approx(slow, abs=1e-5)


@pytest.mark.parametrize("count", [5, 40])
def test_a_sparing_projection_solves_its_penalised_least_squares(count):
    rows, others, x = noise(2, 12), noise(count, 12, seed=2), noise(12, seed=1)

    def cost(change):
        return np.square(change).sum() + 0.3 * np.square(others.numpy() @ change).sum()

    condition = {"type": "eq", "fun": lambda change: rows.numpy() @ (x.numpy() + change)}
    slow = x.numpy() + minimize(cost, np.zeros(12), constraints=condition, tol=1e-12).x
    assert LowRankMap(rows.T, sparing(rows, others, 0.3))(x).numpy() == pytest.approx(slow, abs=1e-5)


def test_the_random_control_of_a_slanted_projection_changes_vectors_by_as_much():
    rows, eye = noise(2, 12), torch.eye(12, dtype=torch.float64)
    real = LowRankMap(rows.T, holding(rows, noise(7, 12, seed=2)))
    change, drawn = (eye - each(eye) for each in (real, randomly_placed(real, torch.Generator().manual_seed(0))))
    assert torch.linalg.svdvals(change)[0] > 1.5
    torch.testing.assert_close(torch.linalg.svdvals(drawn), torch.linalg.svdvals(change))
    torch.testing.assert_close(drawn @ drawn, drawn)
    assert (drawn - change).norm() > change.norm()


@seeded
@given(st.integers(1, 19))
def test_projections_are_idempotent_and_of_the_stated_rank(rank):
    rows = noise(rank, 20, seed=rank)
    dependent = torch.cat([rows, 2 * rows[:1], 0 * rows[:1]])
    assert span(dependent).shape == (20, rank)
    for project in (null_projection(dependent), random_projection(20, rank, torch.Generator().manual_seed(0))):
        matrix = project(torch.eye(20, dtype=torch.float64))
        torch.testing.assert_close(matrix @ matrix, matrix)
        assert matrix.trace() == pytest.approx(20 - rank)


@seeded
@given(st.integers(4, 21), st.integers(-30, 30))
def test_turning_every_component_shifts_the_signal(size, shift):
    readout, x = noise(size, 30, seed=size), noise(30)
    angles = -2 * math.pi * shift * torch.arange(1, size // 2 + 1, dtype=torch.float64) / size
    moved = turned(component_rows(readout, "exact"), angles) @ x
    torch.testing.assert_close(moved, torch.view_as_real(transform((readout @ x).roll(shift))))


def test_shapes_are_checked_while_the_tests_run():
    with pytest.raises(TypeError):
        turned(noise(3, 2, 8), noise(4))

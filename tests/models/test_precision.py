import math

import pytest
import torch

from mechfourier.models.precision import agree

VALUES = torch.tensor([[1.0, -2.0, 4.0], [0.5, 3.0, -1.0]])


def test_a_constant_is_ignored_only_when_asked():
    assert not agree(VALUES + 7, VALUES, torch.float32)
    assert agree(VALUES + 7, VALUES, torch.float32, up_to_constant=True)
    assert not agree(-VALUES, VALUES, torch.float32, up_to_constant=True)


@pytest.mark.parametrize("up_to_constant", [False, True])
def test_a_head_with_one_output_is_compared_as_it_is(up_to_constant):
    scores = VALUES[:, :1]
    assert agree(scores.clone(), scores, torch.float32, up_to_constant=up_to_constant)
    assert not agree(scores + 1, scores, torch.float32, up_to_constant=up_to_constant)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_what_is_not_finite_agrees_with_nothing(value):
    broken = VALUES.clone()
    broken[0, 0] = value
    for ours, theirs in [(broken, VALUES), (VALUES, broken), (broken, broken)]:
        assert not agree(ours, theirs, torch.float32)


def test_the_tolerance_follows_the_precision():
    assert agree(VALUES * 1.001, VALUES, torch.float32)
    assert not agree(VALUES * 1.01, VALUES, torch.float32)
    assert agree(VALUES * 1.01, VALUES, torch.float16)
    assert not agree(VALUES * 1.05, VALUES, torch.float16)
    assert agree(VALUES * 1.05, VALUES, torch.bfloat16)


def test_shapes_are_not_broadcast():
    assert not agree(torch.ones(1, 3), torch.ones(2, 3), torch.float32)

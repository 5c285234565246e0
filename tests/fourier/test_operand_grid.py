"""A neuron, head or direction over the grid of operands."""

import math

import pytest
import torch

import mechfourier as mf
from mechfourier.fourier import operand_grid
from mechfourier.fourier.modular.grids import grid_spectrum, wave_table
from tests import tiny


@pytest.mark.parametrize("kind", ["toy", "gpt2", "llama"])
def test_each_unit_is_what_the_models_own_cache_holds(kind):
    if kind == "toy":
        model = tiny.toy()
        problems, a_at = mf.fourier.modular_problems(model, 5, equals=11), [0] * 25
    else:
        model, pairs = tiny.loaded(kind), [(a, b) for a in range(17, 22) for b in range(3, 7)]
        problems = mf.Problems([f"Add {a} and {b}:" for a, b in pairs], [0] * 20, operands=pairs)
        a_at = mf.activations(model, problems, layers=0, positions="a").index["position"].tolist()
    batch, direction = (
        problems.encode(model),
        torch.randn(model.cfg.d_model, generator=torch.Generator().manual_seed(0)),
    )
    _, cache = model.run_with_cache(batch.tokens)
    rows, last, unit = range(len(problems)), batch.attention_mask.sum(1) - 1, direction / direction.norm()
    written = cache["blocks.1.attn.hook_z"][rows, last, 2] @ model.W_O[1, 2]

    def assert_reads(expected, **options):
        grid = operand_grid(model, problems, layer=1, controls=0, **options).grid.flatten()
        torch.testing.assert_close(grid.float(), expected.detach(), atol=2e-4, rtol=0)

    assert_reads(mf.activations(model, problems, sites="neuron")["neuron", 1][:, 7], neuron=7)
    assert_reads(cache["blocks.1.hook_mlp_out"][rows, a_at] @ unit, direction=direction, site="mlp", position="a")
    assert_reads(written @ unit, head=2, direction=direction)
    assert_reads(cache["blocks.1.attn.hook_pattern"][rows, 2, last, a_at], head=2, attends_to="a")
    centred = written - written.mean(0)
    first = centred @ torch.linalg.svd(centred).Vh[0]
    assert_reads(first * first[first.abs().argmax()].sign(), head=2)


def test_planted_waves_are_named_with_their_shares():
    a, b = torch.meshgrid(torch.arange(20.0).double(), torch.arange(10.0).double(), indexing="ij")
    grid = 7 + 3 * (2 * math.pi * (a + b) / 5 + 1).cos() + 2 * (2 * math.pi * (a - b) / 10).sin() + (-1) ** b
    table = wave_table(grid_spectrum(grid))
    assert table.iloc[:3, :3].to_numpy().tolist() == [[4, 2, "a + b"], [2, -1, "a − b"], [0, 5, "b"]]
    assert table["share"][:3].tolist() == pytest.approx([4.5 / 7.5, 2 / 7.5, 1 / 7.5])
    assert len(table) == (200 - 4) // 2 + 3


def test_a_text_models_wave_is_given_its_period_and_a_constant_is_called_one():
    model, _ = tiny.planted_periods([5, 8])
    result = operand_grid(model, "{a}+{b}", operands=range(10, 20), direction=torch.eye(128)[0], site="embed")
    assert "period 5 in b, holds 100.0%" in result.summary()
    assert result.table["p_value"][:2].tolist() == [0.05, 1]
    task = mf.addition(operands=range(10, 15), templates="{a}+{b}")
    assert "never varies" in operand_grid(model, task, head=0).summary()


def test_repeated_pairs_are_averaged_and_missing_ones_are_refused():
    model, rows = tiny.toy(), [[a, b, end] for a in range(4) for b in range(3) for end in (10, 11)]
    problems, direction = mf.Problems.from_tokens(rows, [0] * len(rows), operand_positions=(0, 1)), torch.eye(32)[3]
    result = operand_grid(model, problems, direction=direction)
    states = mf.activations(model, problems)["resid", 1][:, 3]
    assert result.grid.flatten().tolist() == pytest.approx(states.view(-1, 2).mean(1).tolist(), abs=1e-6)
    assert result.table["share"].sum() == pytest.approx(1)
    with pytest.raises(mf.InputError, match="cover 91%"):
        operand_grid(model, problems[2:], direction=direction)


@pytest.mark.parametrize(
    ("problems", "options", "message"),
    [
        (11, {}, "Name one thing"),
        (11, {"neuron": 1, "head": 1}, "gives neuron, head"),
        (11, {"neuron": 48}, "limit is 47"),
        (11, {"direction": torch.ones(5)}, "32 wide"),
        (11, {"head": 0, "position": "all"}, "one position"),
        ("{a} + {b} =", {"head": 0}, "no tokenizer"),
        ("{a} + {b} =", {"head": 0, "operands": range(501)}, "2 to 500"),
        (mf.Problems.from_tokens([[1, 2]], [3]), {"head": 0}, "do not know their operands"),
        (mf.Problems.from_tokens([[1, 2], [9, 9]], [3, 7], operand_positions=(0, 1)), {"head": 0}, "cover 2%"),
    ],
)
def test_what_makes_no_grid_is_refused(problems, options, message):
    with pytest.raises(mf.InputError, match=message):
        operand_grid(tiny.toy(), problems, **options)

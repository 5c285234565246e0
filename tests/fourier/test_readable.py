"""A reading is a finding only beyond the prompt's own tokens, and beyond the same values in a scrambled order."""

from functools import cache

import pytest
import torch

import mechfourier as mf
from mechfourier import fourier
from tests import planted_adder, tiny

SUMS = mf.addition(operands=range(20)).train
TWO_DIGITS = mf.addition(operands=range(10, 50), templates="{a} + {b} =").train[:400]
DAYS = mf.Problems([f"{word}{day}" for word in "abcdef" for day in tiny.WEEKDAYS], list(range(7)) * 6)


@cache
def parts(numbers):
    return tiny.decoder_tokenizer(numbers=numbers, spaced=0)


@cache
def untrained(seed, numbers, *, planted=None, **changes):
    """With `numbers=10` it writes digit by digit. `planted` adds waves of some periods to some tokens' embeddings."""
    model, tokenizer = tiny.plain(["gpt2", "llama"][seed % 2], tokenizer=parts(numbers), seed=seed, **changes)
    if planted:
        tokens, periods = planted
        waves = planted_adder.waves(range(len(tokens)), periods)
        mixing = torch.randn(waves.shape[1], tiny.WIDTH, generator=torch.Generator().manual_seed(0))
        model.get_input_embeddings().weight.data[tokenizer.convert_tokens_to_ids(list(tokens))] += 0.2 * waves @ mixing
    return mf.load(model, tokenizer=tokenizer)


def readable(result, column="period"):
    return set(result.table[column][result.table["readable"]])


def test_untrained_models_have_no_readable_period_beyond_the_stated_rate():
    findings = []
    for seed in range(10):
        model, problems = (
            (untrained(seed, 100), SUMS) if seed < 6 else (untrained(seed - 6, 10), TWO_DIGITS.at_digit(0))
        )
        findings.append(fourier.fit_planes(model, problems, seed=seed).periods)
        findings.append(readable(fourier.fit_planes(model, problems, periods=[2, 5, 10, 40, 100], seed=seed)))
    assert sum(map(bool, findings)) <= 1


def test_a_wide_untrained_model_gets_no_credit_for_common_pairs_of_tokens():
    model = untrained(0, 10, hidden_size=256)
    found = fourier.fit_planes(model, TWO_DIGITS.at_digit(0), of="a - b", periods=50)
    assert found.table["r2"].max() > 0.5
    assert not readable(found)
    assert "not clearly better than from the prompt's own tokens" in found.summary()


@pytest.mark.parametrize("planted", [None, (tuple(map(str, range(50))), (7,))], ids=["untrained", "planted"])
def test_an_operands_token_gives_the_same_reading_however_its_position_is_named(planted):
    model = untrained(0, 100, planted=planted)
    problems = mf.addition(operands=range(10, 50), templates="Put:{a},{b}+").train[:300]
    named, indexed = (fourier.fit_planes(model, problems, of="a", periods=[3, 7], position=at) for at in ("a", 2))
    assert named.table.equals(indexed.table)
    assert readable(named) == ({7} if planted else set())
    assert named.table.query("period == 3")["r2"].max() < 0.2


def test_days_are_readable_only_where_they_lie_on_a_circle_in_their_own_order():
    circular, scrambled = (
        untrained(0, 100, planted=(tuple(tiny.WEEKDAYS), (7,))),
        [[3, 0, 5, 6, 1, 4, 2][day] for day in DAYS.answers],
    )
    assert readable(fourier.fit_planes(circular, DAYS, periods=7)) == {7}
    assert not readable(fourier.fit_planes(circular, DAYS, of=scrambled, periods=7))
    assert not readable(fourier.fit_planes(untrained(0, 100), DAYS, periods=7))


def test_a_state_that_names_the_sum_gives_no_period():
    model, problems = untrained(0, 100), mf.addition(operands=range(20), templates="{a}+{b}=").train
    names = torch.randn(39, tiny.WIDTH, generator=torch.Generator().manual_seed(0))
    states = mf.activations(model, problems, layers=0)["resid", 0]

    def name_the_sum(x):
        return names[torch.tensor(problems.answers)[torch.cdist(x, states).argmin(1)]]

    with mf.patched(model, mf.Intervention(name_the_sum, sites="resid", layers=0, positions="last")):
        found = fourier.fit_planes(model, problems, periods=[3, 10], layers=0)
    assert found.table["r2"].min() > 0.9
    assert "Periods 3, 10 can be read, but no better than in a scrambled order" in found.summary()


def test_a_last_digit_is_no_finding_of_a_probe_a_helix_or_a_spectrum():
    for seed in range(2):
        model, options = untrained(seed, 10), {"values": range(100, 300)}
        probes = fourier.probe_residues(model, **options)
        assert "Modulo 2, 5, 10, the number can be read, but not clearly better than from" in probes.summary()
        assert not readable(probes, "modulus")
        assert "is no finding" in fourier.fit_helix(model, layers=0, **options).summary()
        spectrum = fourier.operand_spectrum(model, **options)
        assert spectrum.peaks().empty
        assert 10 in spectrum.provenance["from_tokens"]
        assert "own tokens explain what stands out" in spectrum.summary()


def test_an_untrained_model_has_no_probe_and_no_helix_beyond_the_stated_rate():
    findings = []
    for seed in range(6):
        model, options = untrained(seed, 100), {"values": range(100), "seed": seed}
        findings.append(readable(fourier.probe_residues(model, template="Put:{a}", **options), "modulus"))
        helix = fourier.fit_helix(model, template="Put:{a} and", layers=0, **options)
        findings.append(helix.verdict == "found")
    assert sum(map(bool, findings)) <= 1


@pytest.mark.parametrize(("numbers", "operands"), [(100, range(20)), (10, range(13, 38))])
def test_an_untrained_neuron_has_no_wave_over_the_operands_beyond_the_stated_rate(numbers, operands):
    options = {"layer": 0, "neuron": 3, "operands": operands}
    grids = [fourier.operand_grid(untrained(seed, numbers), "{a}+{b}=", **options) for seed in range(6)]
    assert sum(grid.table["p_value"].min() <= 0.05 for grid in grids) <= 1


def test_answers_may_be_the_words_of_a_number_space():
    model = untrained(0, 100, planted=(tuple(tiny.WEEKDAYS), (7,)))
    words = mf.Problems(DAYS.prompts, [tiny.WEEKDAYS[day] for day in DAYS.answers])
    assert readable(fourier.fit_planes(model, words, periods=7, numbers=tiny.WEEKDAYS)) == {7}

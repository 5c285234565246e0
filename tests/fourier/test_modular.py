"""Modular arithmetic: the measures against their definitions, and the published pizza and clock."""

import math
import operator

import pytest
import torch
from torch.nn.functional import cross_entropy

import mechfourier as mf
from mechfourier.fourier import modular_analysis, modular_problems, modular_progress
from mechfourier.fourier.modular import measures
from tests import tiny


def all_pairs(p, *after, between=()):
    return torch.tensor([[a, *between, b, *after] for a in range(p) for b in range(p)])


def scores(logits, answers):
    logits = logits.reshape(len(answers), -1)
    return [float((logits.argmax(-1) == answers).double().mean()), float(cross_entropy(logits, answers))]


def found(result, kind):
    return [result.measures[f"{kind}_accuracy"], result.measures[f"{kind}_loss"]]


@pytest.mark.parametrize(
    ("name", "keys", "also", "excluded", "irrelevance", "symmetricity", "circularity"),
    [
        ("pizza", [17, 3, 15], {25, 6, 29}, [0.120, 4.88], 0.1717, 0.994, 0.9978),
        ("clock", [13, 16, 21], {17}, [0.025, 6.5], 0.8483, 0.346, 0.9989),
    ],
)
def test_the_published_models_have_their_reference_values(
    shared, name, keys, also, excluded, irrelevance, symmetricity, circularity
):
    result = modular_analysis(mf.load(shared / f"models/modular-addition/{name}.safetensors"), 59, gradient_logits=4)
    table = result.table.set_index("measure")
    assert (result.algorithm, result.key_frequencies) == (name, keys)
    assert set(result.embedding_frequencies) == {*keys, *also}
    assert result.measures["accuracy"] == result.measures["restricted_accuracy"] == 1
    assert found(result, "excluded") == pytest.approx(excluded, abs=1e-3)
    assert result.measures["distance_irrelevance"] == pytest.approx(irrelevance, abs=1e-4)
    assert result.measures["circularity"] == pytest.approx(circularity, abs=1e-4)
    low, high = table.loc["gradient_symmetricity", ["value_low", "value_high"]]
    assert low - 5e-4 < symmetricity < high + 5e-4 < low + 0.02
    assert table["p_value"].dropna().tolist() == [0.05, 0.05]
    assert table.loc["excluded_accuracy", "control_value"] == 1
    assert f"It is a {name}" in result.summary() and not result.notes


@pytest.mark.parametrize(
    ("p", "changes"),
    [(11, {}), (10, {"normalization_type": "LN", "d_vocab": 11}), (11, {"d_vocab_out": 12, "attn_only": True})],
    ids=["plain", "even, with norms", "attention only, with an equals logit"],
)
def test_each_measure_is_its_definition(p, changes):
    model, tokens, keys = tiny.toy(**changes), all_pairs(p, p), [2, 5]
    result = modular_analysis(model, p, frequencies=keys, gradient_logits=None)
    answers, kept = tokens[:, :2].sum(1) % p, {}
    hooks = [("blocks.0.hook_resid_pre", lambda x, hook: kept.update(embedded=x))]
    if "attn_only" not in changes:
        hooks.append(("blocks.1.mlp.hook_post", lambda x, hook: kept.update(neurons=x[:, -1].detach())))
    logits = model.run_with_hooks(tokens, fwd_hooks=hooks)[:, -1]

    gradients = [torch.autograd.grad(logits[:, c].sum(), kept["embedded"], retain_graph=True)[0] for c in range(p)]
    cosines = torch.stack([torch.cosine_similarity(each[:, 0], each[:, 1]) for each in gradients])
    assert result.measures["gradient_symmetricity"] == pytest.approx(float(cosines.mean()), abs=1e-5)

    logits = logits.detach().double()
    terms, mask = torch.fft.fft2(logits.view(p, p, -1), dim=(0, 1)), torch.zeros(p, p, 1)
    for k in keys:
        mask[k, k] = mask[-k, -k] = 1
    excluded = torch.fft.ifft2(terms * (1 - mask), dim=(0, 1)).real
    mask[0, 0] = 1
    restricted = torch.fft.ifft2(terms * mask, dim=(0, 1)).real
    assert found(result, "excluded") == pytest.approx(scores(excluded, answers), abs=1e-5)
    assert found(result, "restricted") == pytest.approx(scores(restricted, answers), abs=1e-5)
    assert result.measures["loss"] == pytest.approx(mf.evaluate(model, modular_problems(model, p)).loss, abs=1e-5)

    def share(power, places):
        return power[[*{place % p for place in places}]].sum() / power[1:].sum()

    power = torch.fft.fft(logits[:, :p]).abs().square().sum(0)
    expected = [float(share(power, (k, -k))) for k in range(1, p // 2 + 1)]
    assert result.frequencies["logits"].tolist() == pytest.approx(expected, abs=1e-6)

    if p % 2:
        right = logits[range(p * p), answers]
        spreads = [right[(tokens[:, 0] - tokens[:, 1]) % p == d].std(correction=0) for d in range(p)]
        assert result.measures["distance_irrelevance"] == pytest.approx(
            float(sum(spreads) / p / right.std(correction=0))
        )
    else:
        assert "odd modulus" in result.table.set_index("measure").loc["distance_irrelevance", "note"]

    if "neurons" not in kept:
        assert result.neurons.empty and math.isnan(result.measures["tuned_neurons"])
        return
    power = torch.fft.fft2(kept["neurons"].double().view(p, p, -1), dim=(0, 1)).abs().square()
    power[0, 0] = 0
    blocks = [[*{0, k, p - k}] for k in range(1, p // 2 + 1)]
    best = (torch.stack([power[block][:, block].sum((0, 1)) for block in blocks]) / power.sum((0, 1))).max(0)
    # A neuron that fires on one pair alone has as much in every frequency.
    ours, clear = result.neurons.query("layer == 1"), (best.values > 0.15).numpy()
    assert ours["share"].tolist() == pytest.approx(best.values.tolist(), abs=1e-5, nan_ok=True)
    assert ours["frequency"][clear].tolist() == (best.indices[clear] + 1).tolist() != []


@pytest.mark.parametrize(
    "operation", ["subtraction", operator.mul, lambda a, b: a * pow(b, -1, 11) if b else None], ids=["-", "*", "/"]
)
def test_other_operations_get_the_measures_that_apply(operation):
    model, tokens = tiny.toy(d_vocab=13, n_ctx=4), all_pairs(11, 12, between=[11])
    result = modular_analysis(model, 11, operation=operation, sign=11, equals=12, frequencies=3)
    function = operator.sub if operation == "subtraction" else operation
    answers = [function(a, b) for a, _, b, _ in tokens.tolist()]
    rows = [row for row, answer in enumerate(answers) if answer is not None]
    logits, answers = model(tokens[rows])[:, -1].detach(), torch.tensor([answers[row] % 11 for row in rows])
    angles = 2 * math.pi * 3 * torch.arange(11) / 11
    wave = logits @ (angles[:, None] - angles).cos() * 2 / 11
    assert found(result, "restricted") == pytest.approx(scores(wave, answers), abs=1e-5)
    assert found(result, "excluded") == pytest.approx(scores(logits - wave, answers), abs=1e-5)
    missing = result.table[result.table["value"].isna()]
    assert missing["measure"].tolist() == ["distance_irrelevance", "gradient_symmetricity"]
    assert missing["note"].str.startswith("Does not apply").all() and result.algorithm is None
    assert len(result.figures()) == 4


def test_addition_is_known_by_its_answers_and_a_model_that_cannot_add_gets_no_name():
    model = tiny.toy()
    with pytest.warns(mf.MechFourierWarning, match="cannot do this task"):
        own = modular_analysis(model, 11, operation=lambda a, b: b + a + 11)
    with torch.inference_mode():
        assert own.measures == modular_analysis(model, 11, equals=11).measures
    assert own.algorithm is None and "no mechanism" in own.summary()
    assert all(weight.grad is None for weight in model.parameters())
    assert modular_analysis(model, 11, equals=False).provenance["prompt"] == "[a, b]"


def test_it_measures_the_model_as_it_is_patched():
    model = tiny.toy()
    with mf.patched(model, mf.Intervention(torch.zeros_like, sites="attn", positions="all")):
        result = modular_analysis(model, 11)
    assert result.neurons["share"].isna().all() and result.measures["gradient_symmetricity"] == 0
    assert result.provenance["active"]


def test_circles_are_circular_and_noise_is_not():
    angles = 2 * math.pi * torch.arange(31.0, dtype=torch.float64)[:, None] * torch.tensor([4, 9]) / 31
    generator = torch.Generator().manual_seed(0)
    rotation = torch.linalg.qr(torch.randn(20, 4, generator=generator, dtype=torch.float64)).Q
    circles = torch.cat([angles.cos(), angles.sin()], 1) * torch.tensor([2, 1, 2, 1]) @ rotation.T + 5
    assert measures.circularity(circles) == pytest.approx(1)
    assert measures.key_frequencies(measures.frequency_shares(circles.T)) == [4, 9]
    assert measures.circle(circles, 9).norm(dim=1).tolist() == pytest.approx([1] * 31)
    assert measures.circularity(torch.randn(31, 20, generator=generator, dtype=torch.float64)) < 0.4
    assert math.isnan(measures.circularity(torch.full((31, 20), 0.1, dtype=torch.float64)))
    mixed = [(0.95, 0.5, 0.995), (0.5, 0.3, 0.995), (0.95, 0.3, 0.98), (0.5, 0.5, 0.98)]
    assert {measures.algorithm_of(*values) for values in mixed} == {"neither"}


@pytest.mark.parametrize(
    ("modulus", "options", "message"),
    [
        (12, {}, "11 logits"),
        (10**9, {}, "limit is 400"),
        (11, {"equals": 12}, "tokens run from 0 to 11"),
        (11, {"equals": 11, "sign": 11}, "does not fit"),
        (11, {"operation": "plus"}, "Choose from 'addition'"),
        (11, {"operation": lambda a, b: a / 2}, "whole number"),
        (11, {"frequencies": 6}, "1 to 5"),
    ],
)
def test_what_cannot_be_measured_is_refused(modulus, options, message):
    with pytest.raises(mf.InputError, match=message):
        modular_analysis(tiny.toy(), modulus, **options)


def test_a_model_with_a_tokenizer_is_sent_to_the_lens():
    with pytest.raises(mf.InputError, match="has a tokenizer"):
        modular_analysis(tiny.loaded("gpt2"), 11)


def test_progress_follows_a_users_models_with_the_last_ones_frequencies():
    models = {0: tiny.toy(1), 250: tiny.toy(2)}
    problems = modular_problems(models[0], 11)
    result = modular_progress(models, 11, train=problems[::2], frequencies=[1, 4])
    assert result.table["step"].tolist() == [0, 250] and result.grokked is False
    for row, model in zip(result.table.itertuples(), models.values(), strict=True):
        alone = modular_analysis(model, 11, frequencies=[1, 4], controls=19).table.set_index("measure")
        assert [row.restricted_loss, row.restricted_control] == pytest.approx(
            alone.loc["restricted_loss", ["value", "control_value"]].tolist()
        )
        assert row.excluded_loss == pytest.approx(alone.loc["excluded_loss", "value"])
        assert row.train_loss == pytest.approx(mf.evaluate(model, problems[::2]).loss, abs=1e-5)
        assert row.test_loss == pytest.approx(mf.evaluate(model, problems[1::2]).loss, abs=1e-5)
    backwards = modular_progress(dict(reversed(models.items())), 11, train=problems[::2], frequencies=[1, 4])
    assert backwards.table.equals(result.table)
    unsplit = modular_progress({"early": models[0], "late": models[250]}, 11)
    assert unsplit.key_frequencies == modular_analysis(models[250], 11).key_frequencies
    assert unsplit.grokked is None and "train=" in unsplit.summary() and len(unsplit.figures()) == 3
    with pytest.raises(mf.InputError, match="do not record their modulus"):
        modular_progress(models)
    with pytest.raises(mf.InputError, match="of residues modulo 11"):
        modular_progress(models, 11, train=[(3, 11)])

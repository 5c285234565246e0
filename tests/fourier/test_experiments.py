"""Each analysis on a model whose mechanism is known."""

import math

import pytest
import torch

import mechfourier as mf
from mechfourier import fourier
from tests import tiny
from tests.fourier.test_lens import coefficients_of, number_ids

PERIODS = [2, 5, 8, 40]


@pytest.fixture(scope="module")
def planted():
    return tiny.planted_periods(PERIODS)


def test_attribution_finds_the_one_module_that_writes(planted):
    table = fourier.attribute(*planted).table.set_index(["site", "layer"])["margin"]
    assert table["mlp", 1] > 10
    assert table.drop(("mlp", 1)).abs().max() < 1e-4


def test_one_prompts_logits_and_waves_meet_at_its_answer(planted):
    model, problems = planted
    assert fourier.number_logits(model, "Put:23").overview()["resid"].tolist()[1:] == [23, 23]
    rebuilt = fourier.reconstruct(model, problems[23], top=4)
    assert sorted(rebuilt.table["period"]) == PERIODS
    assert rebuilt.table["prediction"].iloc[-1] == 23
    assert rebuilt.table.query("band == 'low'")["period"].tolist() == [40]
    logits = model(problems[23].encode(model).tokens)[0, -1, number_ids(model)].detach()
    torch.testing.assert_close(rebuilt.waves.sum(0), logits - logits.mean(), atol=1e-3, rtol=1e-3)
    with pytest.raises(mf.InputError, match="one prompt"):
        fourier.reconstruct(model, problems)


@pytest.mark.parametrize("family", ["gpt2", "llama", "gpt_neox"])
def test_each_heads_spectrum_is_that_of_its_own_output(family):
    (plain, model), problem, seen = tiny.pair(family), tiny.problems(1), []
    path = {"gpt2": "h.1.attn.c_proj", "llama": "layers.1.self_attn.o_proj", "gpt_neox": "layers.1.attention.dense"}
    projection = plain.base_model.get_submodule(path[family])
    with projection.register_forward_pre_hook(lambda _, args: seen.append(args[0][0, -1])):
        plain(problem.encode(model).tokens)
    outputs = projection(seen[0] * torch.eye(4).repeat_interleave(16, 1)) - projection(0 * seen[0])
    final = model.run_with_cache(problem.encode(model).tokens)[1]["blocks.2.hook_resid_post"][0, -1]
    wanted = mf.spectrum(model, outputs, final_residual=final).magnitude.flatten().numpy()
    assert fourier.head_lens(model, problem, layers=1).table["magnitude"].to_numpy() == pytest.approx(wanted, rel=1e-3)


def test_heads_that_are_normalised_afterwards_are_refused():
    with pytest.raises(mf.InputError, match="do not add up"):
        fourier.head_lens(tiny.loaded("gemma2"), tiny.problems())


@pytest.fixture(scope="module")
def helical():
    """A random model whose number embeddings are a helix with periods 5 and 10, and a little noise."""
    tokenizer = tiny.decoder_tokenizer(numbers=100, spaced=10)
    plain, _ = tiny.plain("llama", tokenizer=tokenizer)
    angles = 2 * math.pi * torch.arange(100.0)[:, None] / torch.tensor([5, 10])
    mixing = torch.randn(4, 64, generator=torch.Generator().manual_seed(0))
    ids = tokenizer.convert_tokens_to_ids([str(n) for n in range(100)])
    plain.model.embed_tokens.weight.data[ids] += torch.cat([angles.cos(), angles.sin()], 1) @ mixing
    return mf.load(plain, tokenizer=tokenizer)


def test_embedding_spectra_find_the_planted_periods_in_the_right_matrix(helical):
    found = fourier.embedding_spectrum({"helical": helical, "encoder": tiny.loaded("bert")})
    peaks = found.peaks()
    assert sorted(zip(peaks["model"], peaks["site"], peaks["period"], strict=True)) == [
        ("helical", "embedding", p) for p in (5, 10)
    ]
    wanted = coefficients_of(helical.W_E[number_ids(helical)].T).abs().square().mean(0).sqrt()
    assert found.table["magnitude"][:20].to_numpy() == pytest.approx(wanted.numpy(), rel=1e-4)
    agreement = fourier.embedding_clusters(helical).agreement.set_index("grouping")["adjusted_mutual_information"]
    assert agreement["residue modulo 10"] == pytest.approx(1)
    assert agreement["magnitude"] < 0.05


def test_operand_spectra_probes_and_the_helix(helical):
    options = {"values": range(100), "layers": [0]}
    assert {5, 10} <= set(fourier.operand_spectrum(helical, template="Put:{a}", **options).peaks()["period"])
    probes = fourier.probe_residues(helical, template="Put:{a}", moduli=[5, 7], **options).table
    assert probes["kappa"][0] == 1
    assert max(probes["kappa"][1], *probes["control_kappa"]) < 0.25
    fits = fourier.fit_helix(helical, template="Put:{a} and", periods=[5, 10], **options).table.set_index("fit")
    assert fits.loc["helix", "r2"] > 0.9 > 0.2 > fits.loc["random periods", "r2"]
    assert fits.loc["helix", "recovered"] == pytest.approx(fits.loc["true state", "recovered"], abs=0.03)
    assert fits.loc["helix", "recovered"] > fits.loc["random periods", "recovered"]
    with pytest.raises(mf.InputError, match="must go on after"):
        fourier.fit_helix(helical, template="Put:{a}")


def test_the_audit_describes_each_kind_of_tokenizer():
    kinds = [tiny.decoder_tokenizer(*sizes) for sizes in ((41, 20), (30, 50), (100, 0), (10, 0))]
    audits = [fourier.audit_tokenizer(tokenizer, up_to=120) for tokenizer in kinds]
    facts = [(a.single_tokens, a.leading_space, a.separate_space, a.by_digit) for a in audits]
    assert facts == [
        (41, False, False, False),
        (50, True, False, False),
        (100, False, True, False),
        (10, False, True, True),
    ]
    assert audits[3].table.query("number == 108")["pieces"].tolist() == ["1|0|8", " |1|0|8"]


def test_comparison_tells_a_planted_model_from_a_random_one(planted):
    model, problems = planted
    scores = fourier.compare({"planted": model, "random": tiny.loaded("gpt2")}, problems).scores
    assert scores["accuracy"][0] == 1 > 0.2 > scores["accuracy"][1]
    assert [sorted(map(float, periods.split(", "))) if periods else [] for periods in scores["peak_periods"]] == [
        PERIODS,
        [],
    ]

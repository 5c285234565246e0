import gc

import numpy as np
import pytest
import torch

import mechfourier as mf
from tests import tiny
from tests.fourier.test_mathematics import slow_basis


def number_ids(model, size=40):
    return model.tokenizer.convert_tokens_to_ids([str(n) for n in range(size)])


def coefficients_of(logits, convention="exact"):
    cos, sin = torch.einsum("kpn,...n->p...k", slow_basis(logits.shape[-1], convention), logits.detach().double())
    return torch.complex(cos, -sin).to(torch.complex64)


@pytest.mark.parametrize("fold", [False, True])
@pytest.mark.parametrize("family", tiny.DECODERS)
def test_the_last_layer_is_the_models_own_logits_and_the_modules_sum_to_it(family, fold):
    plain, model = tiny.pair(family)
    if fold and tiny.ON_VERSION_3 and type(model).__name__ != "HookedTransformer":
        pytest.skip("TransformerLens 3.9 cannot load this family from a config, so it cannot fold it")
    model, problems = tiny.folded(family) if fold else model, tiny.problems(6)
    logits = torch.stack([plain(problems[row].encode(model).tokens).logits[0, -1] for row in range(6)])
    if family == "gemma2":
        logits = 3 * torch.atanh(logits / 3)
    lens = mf.fourier_lens(model, problems, keep_coefficients=True)
    torch.testing.assert_close(
        lens.coefficients[:, 2, -1], coefficients_of(logits[:, number_ids(model)]), atol=2e-3, rtol=1e-3
    )
    answers = logits[range(6), problems.encode(model).answer_ids]
    table = mf.fourier.attribute(model, problems).table
    assert table["margin"].sum() == pytest.approx(
        (answers - logits[:, number_ids(model, 41)].mean(1)).mean().item(), abs=1e-3
    )
    assert fold or table["logit"].sum() == pytest.approx(answers.mean().item(), abs=1e-3)


@pytest.mark.parametrize("convention", ["exact", "paper"])
def test_every_site_against_plain_hugging_face(convention):
    (plain, model), problems = tiny.pair("gpt2"), tiny.problems(7)
    unembed = plain.lm_head.weight[number_ids(model, 41 if convention == "paper" else 40)]
    norm, wanted = plain.transformer.ln_f, []
    for row in range(7):
        seen = []
        modules = [module for block in plain.transformer.h for module in (block.attn.c_proj, block.mlp, block)]
        handles = [
            module.register_forward_hook(lambda _m, _a, x, seen=seen: seen.append(x[0, -1])) for module in modules
        ]
        plain(problems[row].encode(model).tokens)
        for handle in handles:
            handle.remove()
        states = torch.stack(seen).unflatten(0, (3, 3)).transpose(0, 1)
        if convention == "exact":
            scale = (states[2, -1].var(unbiased=False) + norm.eps).sqrt()
            states = torch.cat(
                [(states[:2] - states[:2].mean(-1, keepdim=True)) / scale * norm.weight, norm(states[2:])]
            )
        wanted.append(coefficients_of(states @ unembed.T, convention))
    lens = mf.fourier_lens(model, problems, convention=convention, keep_coefficients=True)
    torch.testing.assert_close(lens.coefficients, torch.stack(wanted), atol=1e-4, rtol=1e-3)
    assert lens.table["magnitude"].to_numpy() == pytest.approx(
        torch.stack(wanted).abs().mean(0).flatten().numpy(), rel=1e-3
    )
    assert lens.table.iloc[21][["site", "layer", "component", "period"]].tolist() == ["attn", 1, 2, 20]


@pytest.mark.parametrize(
    ("size", "periods", "options"),
    [
        (40, [2, 5, 8, 20, 40], {}),
        (41, [2, 2.5, 10], {}),
        (45, [3, 5, 9], {"numbers": 45}),
        (60, [2, 3, 60], {"numbers": range(60)}),
    ],
)
@pytest.mark.parametrize("noise", [0, 0.01])
def test_a_planted_model_gives_back_exactly_its_periods(size, periods, options, noise):
    model, problems = tiny.planted_periods(periods, size, noise)
    peaks = mf.fourier_lens(model, problems, **options).peaks()
    assert set(zip(peaks["site"], peaks["layer"], strict=True)) == {("mlp", 1), ("resid", 1), ("resid", 2)}
    for _, found in peaks.groupby(["site", "layer"]):
        assert sorted(found["period"]) == pytest.approx(periods)
    assert peaks["tracking"].min() > 0.99
    assert peaks["crest_offset"].abs().max() < 0.05


def test_what_is_the_same_for_every_prompt_is_set_apart():
    model, problems = tiny.planted_periods([2, 5, 8, 40])
    even = mf.fourier_lens(model, problems[::2]).table.query("site == 'mlp' and layer == 1").set_index("period")
    assert even.loc[2, "varying"] < 1e-3 * even.loc[2, "constant"]
    assert even.loc[5, "constant"] < 1e-3 * even.loc[5, "varying"]
    shifted = mf.fourier_lens(model, mf.Problems(problems.prompts[1:], problems.answers[:-1])).peaks()
    assert shifted.query("period > 2")["crest_offset"].to_numpy() == pytest.approx(1, abs=0.05)


def test_the_shortest_periods_are_wide_enough_to_see_in_the_heat_map():
    model, problems = tiny.planted_periods([2, 5], 400)
    heat = mf.fourier_lens(model, problems[::9]).figure().data[-2]
    edges, strong = np.array(heat.x), heat.z[-1] > 0.5 * heat.z[-1].max()
    for period in (2, 5):
        own = strong & (heat.customdata[-1, :, 0] == period)
        assert np.diff(edges)[own].sum() > 0.015 * np.ptp(edges)


def test_accuracy_by_layer_shows_where_the_answer_appears():
    model, problems = tiny.planted_periods([2, 5, 8, 40])
    lens = mf.fourier_lens(model, mf.Problems(problems.prompts[2:], [n - n % 2 * 2 for n in problems.answers[2:]]))
    assert lens.by_layer.table[["exact", "within_2", "within_10"]].iloc[1:].to_numpy().tolist() == [[0.5, 1, 1]] * 2
    assert lens.by_layer.table["exact"][0] < 0.1


def test_under_an_edit_of_the_final_norm_the_lens_reads_the_models_own_logits_or_refuses():
    model, problem = tiny.loaded("gpt2"), tiny.problems(1)
    shift = mf.Intervention(lambda x: x.roll(1, -1) + 0.3, sites="ln_final")
    with mf.patched(model, mf.zero_dims(range(20)), shift):
        logits = model(problem.encode(model).tokens)[:, -1, number_ids(model)]
        lens = mf.fourier_lens(model, problem, keep_coefficients=True)
    torch.testing.assert_close(lens.coefficients[:, 2, -1], coefficients_of(logits), atol=1e-4, rtol=1e-3)
    with mf.patched(model, mf.outliers.clamp_dims(3, 50)), pytest.raises(mf.InputError, match="not by one linear map"):
        mf.fourier_lens(model, problem)


def test_the_attribution_sums_to_the_logit_under_an_edit_of_the_residual():
    model, problem = tiny.loaded("gpt2"), tiny.problems(1)
    batch = problem.encode(model)
    with mf.patched(model, mf.Intervention(lambda x: x.flip(-1), sites="resid", layers=1)):
        logit = model(batch.tokens)[0, -1, batch.answer_ids].item()
        table = mf.fourier.attribute(model, problem).table.set_index("site")["logit"]
    assert table.sum() == pytest.approx(logit, abs=1e-4)
    assert abs(table["resid"]) > 0.01


def test_spectrum_reads_a_cache_as_the_lens_does():
    model, problem = tiny.loaded("llama"), tiny.problems(1)
    _, cache = model.run_with_cache(problem.encode(model).tokens)
    lens, final = mf.fourier_lens(model, problem, keep_coefficients=True), cache["blocks.2.hook_resid_post"]
    module = mf.spectrum(model, cache["blocks.1.hook_mlp_out"], final_residual=final)
    torch.testing.assert_close(module.coefficients[0, -1], lens.coefficients[0, 1, 1], atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(
        mf.spectrum(model, final[0, -1], is_residual=True).coefficients,
        lens.coefficients[0, 2, 2],
        atol=1e-5,
        rtol=1e-4,
    )
    with pytest.raises(mf.InputError, match=r"\[\.\.\., 64\]"):
        mf.spectrum(model, torch.ones(3, 5))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_precisions_are_read_in_at_least_fp32_and_patched_in_their_own(dtype):
    plain, tokenizer = tiny.plain("gpt2")
    model, problems = mf.load(plain, tokenizer=tokenizer, dtype=dtype), tiny.problems(8)
    ours, wanted = (mf.fourier_lens(m, problems).table["magnitude"].to_numpy() for m in (model, tiny.loaded("gpt2")))
    assert np.linalg.norm(ours - wanted) < 0.03 * np.linalg.norm(wanted)
    with mf.patched(model, mf.low_pass(), mf.zero_dims(3)):
        assert model.run_with_cache(problems[:1].encode(model).tokens)[1]["blocks.1.hook_mlp_out"].dtype == dtype


def test_memory_stays_flat_and_no_graph_is_kept():
    model, alive = tiny.loaded("gpt2"), []

    def count(x):
        assert not x.requires_grad
        if len(alive) in (3, 40):
            gc.collect()
            alive.append(sum(t.numel() for t in gc.get_objects() if issubclass(type(t), torch.Tensor)))
        else:
            alive.append(0)
        return x

    with mf.patched(model, mf.Intervention(count, sites="mlp", layers=2)), mf.options(batch_size=4):
        mf.fourier_lens(model, mf.addition(operands=range(20)).train)
    # Longer prompts hold a few thousand more values in their own batch. Keeping each batch would add over 25,000.
    assert 0 < alive[40] < alive[3] + 12_000


def test_problems_that_cannot_be_read_are_counted_and_explained():
    model = tiny.loaded("gpt2")
    with pytest.warns(mf.MechFourierWarning, match="1 of 2 problems are left out"):
        lens = mf.fourier_lens(model, mf.Problems(["Total:", "Add:"], [987, 40]))
    assert lens.problems.tolist() == [1]
    assert any("cannot do this task" in note and "0.0%" in note for note in lens.notes)
    assert lens.figure().data


def test_a_digit_by_digit_model_is_sent_to_the_digit_lens():
    plain, tokenizer = tiny.plain("llama", tokenizer=tiny.decoder_tokenizer(numbers=10, spaced=0))
    model, problems = mf.load(plain, tokenizer=tokenizer), mf.Problems(["Total:", "Add:"], [987, 40])
    with pytest.raises(mf.InputError, match="digit_lens"):
        mf.fourier_lens(model, problems)
    lens = mf.fourier.digit_lens(model, problems, place=1, keep_coefficients=True)
    logits = torch.stack(
        [plain(torch.tensor([tokenizer.encode(text)])).logits[0, -1] for text in ("Total: 9", "Add: ")]
    )
    torch.testing.assert_close(
        lens.coefficients[:, 2, -1], coefficients_of(logits[:, number_ids(model, 10)]), atol=1e-4, rtol=1e-3
    )
    with pytest.raises(mf.InputError, match="digit by digit"):
        mf.fourier.digit_lens(tiny.loaded("gpt2"), problems[1:])


def test_any_list_of_tokens_is_a_number_space():
    (plain, model), problems = tiny.pair("gpt2"), mf.Problems(["After Monday is", "After Friday is"], [1, 5])
    lens = mf.fourier_lens(model, problems, numbers=tiny.WEEKDAYS, keep_coefficients=True)
    logits = plain(problems[:1].encode(model).tokens).logits[
        0, -1, model.tokenizer.convert_tokens_to_ids(tiny.WEEKDAYS)
    ]
    torch.testing.assert_close(lens.coefficients[0, 2, -1], coefficients_of(logits), atol=1e-4, rtol=1e-3)
    assert lens.table["period"].unique() == pytest.approx([7, 3.5, 7 / 3])


def test_a_model_whose_writes_do_not_sum_is_handled_or_refused():
    plain, tokenizer = tiny.plain("granite", residual_multiplier=0.3, logits_scaling=4.0)
    if not tiny.ON_VERSION_3:
        model, problem = mf.load(plain, tokenizer=tokenizer), tiny.problems(1)
        batch = problem.encode(model)
        wanted = plain(batch.tokens).logits[0, -1, batch.answer_ids].item()
        assert mf.fourier.attribute(model, problem).table["logit"].sum() == pytest.approx(wanted, abs=1e-4)
    model = mf.load(tiny.plain("gpt2")[0], tokenizer=tokenizer)
    block = model.blocks[1]
    original = block.forward
    vars(block)["forward"] = lambda *args, **kwargs: 1.5 * original(*args, **kwargs)
    with pytest.raises(mf.InputError, match="do not sum"):
        mf.fourier_lens(model, tiny.problems())


def test_the_paper_convention_refuses_folded_weights():
    with pytest.raises(mf.InputError, match=r"folded.*mf\.load"):
        mf.fourier_lens(tiny.folded("gpt2"), tiny.problems(), convention="paper")


def test_a_large_run_judges_an_even_sample_on_either_path():
    model, problems = tiny.planted_periods([2, 5, 8, 40])
    many = mf.Problems(problems.prompts * 15, [n if n % 4 else n + 1 for n in problems.answers] * 15)
    for fast in (True, False):
        with mf.options(fast=fast, batch_size=7):
            lens = mf.fourier_lens(model, many)
        assert (lens.accuracy, lens.provenance["judged"], lens.by_layer.table["exact"][2]) == (0.5, 300, 0.75)


def test_the_lens_takes_the_number_space_of_an_active_filter():
    model, problems = tiny.loaded("gpt2"), mf.Problems(["After Monday is"], [1])
    with mf.patched(model, mf.remove_periods(7, numbers=tiny.WEEKDAYS)):
        table = mf.fourier_lens(model, problems).table
    assert table.query("period == 7 and site == 'mlp'")["magnitude"].tolist() == pytest.approx([0] * 3, abs=1e-6)


@pytest.mark.parametrize("changes", [{}, {"normalization_type": "LN", "attn_only": True}, {"n_ctx": 2}])
def test_a_model_with_no_tokenizer_is_read_on_its_whole_circle(changes):
    model, tokens = tiny.toy(**changes), torch.cartesian_prod(torch.arange(11), torch.arange(2))
    problems = mf.Problems.from_tokens(tokens, tokens.sum(1) % 11)
    lens, logits = mf.fourier_lens(model, problems, keep_coefficients=True), model(tokens)[:, -1].detach()
    torch.testing.assert_close(lens.coefficients[:, -1, -1], coefficients_of(logits), atol=1e-4, rtol=1e-3)
    gaps = (logits.argmax(1) - tokens.sum(1)) % 11
    assert lens.by_layer.table["within_2"][1] == pytest.approx(((gaps <= 2) | (gaps >= 9)).double().mean())
    total = mf.fourier.attribute(model, problems).table["logit"].sum()
    assert total == pytest.approx(logits[range(22), problems.answers].mean().item(), abs=1e-4)


def test_a_context_of_two_is_enough():
    plain, tokenizer = tiny.plain("gpt2", max_position_embeddings=2)
    lens = mf.fourier_lens(mf.load(plain, tokenizer=tokenizer), mf.Problems(["3:"], [3]), keep_coefficients=True)
    ids = tokenizer.convert_tokens_to_ids([str(n) for n in range(40)])
    logits = plain(torch.tensor([tokenizer.encode("3:")])).logits[0, -1, ids]
    torch.testing.assert_close(lens.coefficients[0, 2, -1], coefficients_of(logits), atol=1e-4, rtol=1e-3)


def test_a_circle_of_residues_is_not_cut_short_and_a_trim_is_noted():
    lens = mf.fourier_lens(*tiny.planted_periods([59 / 17, 59 / 3], 59))
    assert lens.cycle == 59
    assert sorted(lens.overview()["period"]) == pytest.approx([59 / 17, 59 / 3])
    assert "pass numbers=41" in mf.fourier_lens(tiny.loaded("gpt2"), tiny.problems(2)).notes[0]


def test_accuracy_by_layer_claims_nothing_that_a_constant_guess_has():
    plain, tokenizer = tiny.plain("llama", tokenizer=tiny.decoder_tokenizer(numbers=10, spaced=0))
    model, problems = mf.load(plain, tokenizer=tokenizer), mf.Problems([f"{n}:" for n in range(40)], range(100, 140))
    assert "within 10" not in mf.fourier.digit_lens(model, problems).by_layer.summary()
    hundreds = mf.fourier.digit_lens(model, problems, place=2)
    assert "Every answer is the same" in hundreds.by_layer.summary()
    assert "Always answering 1 would be right on 100% of these problems." in hundreds.notes

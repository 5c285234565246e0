"""The fast paths against the plain one."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import mechfourier as mf
from mechfourier.data.prefix_tree import even_runs
from mechfourier.engine import reuse, stacking
from mechfourier.engine.prompts import Prompts
from mechfourier.engine.tally import Tally
from mechfourier.models import families
from mechfourier.models.backends import backend_of, hugging_face, prefixes
from tests import tiny

DECODERS = [*tiny.DECODERS, "mistral", "phi3", "gemma3_text"]
ENCODERS = [*tiny.ENCODERS, "xlm-roberta"]
# tests/models/test_families.py holds these to the plain path, in one short sweep each.
IN_ONE_SWEEP = ["opt", "olmo2", "mixtral", "qwen3_moe", "modernbert", "t5", "dinov2", "whisper"]


def both_ways(function):
    with mf.options(fast=False):
        plain = function()
    return function(), plain


def tokens_run(model, function):
    """How many positions go through the first block. It uses no hook, which would turn the shortcuts off."""
    block, seen = backend_of(model).blocks[0], []
    original = block.forward
    vars(block)["forward"] = lambda x, *args, **kwargs: (
        seen.append(x.shape[0] * x.shape[1]),
        original(x, *args, **kwargs),
    )[1]
    try:
        function()
    finally:
        del vars(block)["forward"]
    return sum(seen)


def assert_less_work_for_the_same(model, column, analysis, **tolerance):
    tables = []
    fast, plain = both_ways(lambda: tokens_run(model, lambda: tables.append(analysis().table)))
    assert fast < 0.8 * plain
    assert tables[0][column].to_numpy() == pytest.approx(tables[1][column].to_numpy(), **tolerance)


def load_inferred(name):
    model, tokenizer = tiny.inferred(name)
    return mf.load(model, tokenizer=tokenizer)


def random_prompts(seed):
    """Ragged rows of few different tokens after one start, so that any two sets of them share some prefixes."""
    rng = np.random.default_rng(seed)
    rows = [[9, 8, 7, 6, *rng.integers(1, 4, rng.integers(2, 7)).tolist()] for _ in range(40)]
    return mf.Problems.from_tokens(rows, [1] * len(rows))


@pytest.mark.parametrize(
    "load",
    [partial(tiny.loaded, family) for family in DECODERS]
    + [partial(tiny.folded, "gpt2"), partial(tiny.rehooked, "gpt2")]
    + [partial(load_inferred, name) for name in tiny.INFERRED],
    ids=[*DECODERS, "folded", "rehooked", *tiny.INFERRED],
)
def test_prefixes_that_other_problems_left_change_no_answer(load, monkeypatch):
    model = load()

    def losses():
        studies = [mf.Study(model, random_prompts(seed)) for seed in (0, 1, 0)]
        with studies[0].reusing():
            return torch.cat([study.weigh({}).scores["intact"].loss for study in studies])

    fast, plain = both_ways(losses)
    torch.testing.assert_close(fast, plain, atol=1e-4, rtol=1e-4)
    monkeypatch.setattr(reuse, "MOST_VALUES", 10_000)  # Some tokens are now forgotten, and the ones after them kept.
    torch.testing.assert_close(losses(), plain, atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(tiny.ON_VERSION_3, reason="a HookedTransformer is never packed")
def test_a_prefix_is_run_once_for_any_problems_that_have_it():
    model, problems = tiny.loaded("llama"), random_prompts(0)
    with mf.Study(model).reusing():
        mf.evaluate(model, problems)
        assert tokens_run(model, lambda: mf.evaluate(model, problems[::2])) == 20  # Their last tokens.


@pytest.mark.parametrize("family", [*DECODERS, "opt", "olmo2", "mixtral", "qwen3_moe"])
def test_many_conditions_read_the_prefixes_without_copying_them(family, monkeypatch):
    model, problems, copies, after = tiny.rehooked(family), random_prompts(0), [], prefixes._after
    directions = torch.randn(9, 8, tiny.WIDTH)
    conditions = {str(n): mf.remove_directions(own, layers=range(n % 2, 3)) for n, own in enumerate(directions)}

    def counted(kept, new, axis):
        copies.append(len(new) // len(kept))
        return after(kept, new, axis)

    monkeypatch.setattr(prefixes, "_after", counted)
    fast, plain = both_ways(lambda: mf.sweep(model, problems, conditions, controls=0).table["loss"].to_numpy())
    assert fast == pytest.approx(plain, rel=1e-4)
    assert max(copies, default=1) == (9 if family in ("gptj", "gemma2") else 1)  # Their attention is never fused.


@pytest.mark.parametrize("family", DECODERS)
def test_shared_prefixes_change_no_answer(family):
    model = tiny.loaded(family)
    # One prompt is the start of another, one is there twice, and some answers take several tokens.
    extra = [("Total of 3", 3), ("Total of 3 and", 4), ("Total of 3", 3), ("Total of 9:", 987)]
    problems = mf.Problems(*zip(*tiny.problems(20), *extra, strict=True)).with_examples(tiny.problems(2))
    for interventions in ([], [mf.high_pass(layers=[0, 1]), mf.zero_dims([5])]):
        with mf.patched(model, *interventions):
            fast, plain = both_ways(lambda: (mf.fourier_lens(model, problems), mf.evaluate(model, problems)))
        assert fast[0].table["magnitude"].to_numpy() == pytest.approx(
            plain[0].table["magnitude"].to_numpy(), rel=2e-3, abs=1e-5
        )
        assert fast[1].table["loss"].to_numpy() == pytest.approx(plain[1].table["loss"].to_numpy(), abs=1e-3)
        assert fast[1].table["output"].tolist() == plain[1].table["output"].tolist()


@pytest.mark.parametrize("family", DECODERS)
def test_kept_keys_and_skipped_layers_change_no_answer(family):
    model = tiny.loaded(family)
    options = {"periods": [2, 40], "sites": ["attn", "mlp", "resid"], "controls": 0}
    fast, plain = both_ways(lambda: mf.fourier.causal_map(model, tiny.problems(), **options).table)
    assert plain["damage"].abs().max() > 1e-3
    assert fast["damage"].to_numpy() == pytest.approx(plain["damage"].to_numpy(), abs=1e-4)


@pytest.mark.parametrize("family", DECODERS + ENCODERS)
def test_starting_at_the_first_changed_layer_changes_no_answer(family):
    model = tiny.loaded(family)
    for outer in ([], [mf.Intervention(lambda x: 0.9 * x + 0.1, sites="resid", positions="all")]):
        with mf.patched(model, *outer):
            fast, plain = both_ways(
                lambda: mf.outliers.layer_damage(model, tiny.texts(4), [3, 9], each=False, controls=0).table
            )
        assert fast["loss"].to_numpy() == pytest.approx(plain["loss"].to_numpy(), abs=1e-5)
        assert fast["damage"].abs().max() > 1e-4


@pytest.mark.parametrize("family", DECODERS + ENCODERS)
def test_a_models_own_wiring_does_not_turn_the_shortcuts_off(family):
    model = tiny.loaded(family)
    assert mf.evaluate(model, tiny.texts(1)).provenance["active"] == []
    assert_less_work_for_the_same(
        model, "loss", lambda: mf.outliers.layer_damage(model, tiny.texts(8), [3], controls=0), abs=1e-5
    )


@pytest.mark.parametrize("kind", ["vit", "wav2vec2", "pre-norm wav2vec2"])
def test_skipping_layers_changes_no_answer_on_images_and_audio(kind, tmp_path):
    rng = np.random.default_rng(0)
    if kind == "vit":
        (plain, processor), data = tiny.vit(), [Image.fromarray(rng.integers(0, 256, (16, 16, 3), dtype=np.uint8))] * 8
    else:
        plain, processor = tiny.wav2vec2(tmp_path, do_stable_layer_norm="pre-norm" in kind)
        data = mf.data.Audio([(rng.standard_normal(4000), 16000) for _ in range(4)])
    model = mf.load(plain, tokenizer=processor)
    assert_less_work_for_the_same(
        model, "loss", lambda: mf.outliers.layer_damage(model, data, 3, controls=0), rel=1e-3, abs=1e-7
    )


def test_every_listed_family_is_compared():
    assert {*families._BUILT_IN, "distilbert", "modernbert", "dinov2"} == {
        *DECODERS,
        *ENCODERS,
        *IN_ONE_SWEEP,
        "vit",
        "wav2vec2",
    }


def test_answers_of_several_tokens_still_skip_layers():
    model, problems = tiny.loaded("gpt2"), mf.Problems(tiny.problems().prompts, [3, 987] * 12)
    filters = {str(k): mf.remove_periods(components=k, layers=2, positions=[-2, -1]) for k in range(1, 9)}
    assert_less_work_for_the_same(
        model, "loss", lambda: mf.ablate(model, problems, filters=filters, controls=0), abs=1e-4
    )


def test_an_intervention_is_never_shown_an_empty_tensor():
    model = tiny.loaded("gpt2")
    with mf.patched(model, mf.Intervention(lambda x: x.minimum(x.quantile(0.9, dim=-1, keepdim=True)))):
        fast, plain = both_ways(lambda: mf.evaluate(model, tiny.problems()).loss)
    assert fast == pytest.approx(plain, abs=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_a_hook_that_transformer_lens_adds_for_the_user_counts_as_the_users(family):
    plain, tokenizer = tiny.plain(family)
    model = mf.load(plain, tokenizer=tokenizer)
    with model.hooks(fwd_hooks=[("blocks.0.hook_mlp_out", lambda x, hook: None)]):
        assert mf.evaluate(model, tiny.texts(1)).provenance["active"] == ["other hooks"]
    model.add_caching_hooks()
    assert mf.evaluate(model, tiny.texts(1)).provenance["active"] == ["other hooks"]


@pytest.mark.parametrize("family", DECODERS)
def test_trees_of_unequal_size_in_several_batches_change_no_answer(family):
    model, problems = tiny.loaded(family), tiny.problems(90)
    problems = mf.Problems(problems.prompts, [answer * 31 ** (row % 2) for row, answer in enumerate(problems.answers)])
    with mf.options(batch_tokens=300):
        fast, plain = both_ways(lambda: mf.evaluate(model, problems).table)
    assert fast["loss"].to_numpy() == pytest.approx(plain["loss"].to_numpy(), abs=1e-3)
    assert fast["output"].tolist() == plain["output"].tolist()


@pytest.mark.parametrize("family", DECODERS)
def test_a_tree_may_be_longer_than_the_models_context(family):
    model = tiny.loaded(family)
    problems = mf.Problems([f"{n} " + "the " * (30 + 2 * n) for n in range(0, 40, 4)], range(10))
    fast, plain = both_ways(lambda: mf.evaluate(model, problems).table["loss"].to_numpy())
    assert fast == pytest.approx(plain, abs=1e-3)


@pytest.mark.parametrize("family", DECODERS)
def test_a_patch_inside_the_prompt_starts_at_its_layer(family):
    model = tiny.loaded(family)
    helix = partial(mf.fourier.fit_helix, model, values=range(40), layers=1)
    assert_less_work_for_the_same(model, "recovered", helix, abs=2e-3)


def test_running_out_of_memory_changes_no_answer():
    model, problems = tiny.loaded("gpt2"), tiny.problems()

    def room_for_three_tokens(x):
        if len(x) > 3:
            raise torch.OutOfMemoryError
        return -x

    wanted = mf.sweep(model, problems, {n: mf.Intervention(torch.neg, layers=n) for n in (0, 2)}, controls=0)
    tight = mf.sweep(model, problems, {n: mf.Intervention(room_for_three_tokens, layers=n) for n in (0, 2)}, controls=0)
    assert tight.table["loss"].tolist() == pytest.approx(wanted.table["loss"].tolist(), abs=1e-5)


def test_a_wrong_start_at_a_later_layer_is_caught_even_on_a_head_with_one_output(monkeypatch):
    plain, tokenizer = tiny.plain("bert", "ForSequenceClassification", num_labels=1)
    model, data = mf.load(plain, tokenizer=tokenizer), mf.data.Labelled(tiny.texts(3), [0.5, 1.5, 2.5])
    conditions = {"late": mf.zero_dims(range(20), layers=1)}
    with mf.options(fast=False):
        wanted = mf.sweep(model, data, conditions, controls=0).table["loss"].tolist()
    monkeypatch.setattr(stacking.Stack, "_input_of", lambda self, copy: self._recorded[0])
    with pytest.warns(mf.MechFourierWarning, match="run plainly"):
        assert mf.sweep(model, data, conditions, controls=0).table["loss"].tolist() == pytest.approx(wanted)


@given(st.lists(st.integers(1, 30), min_size=1, max_size=60), st.integers(1, 100))
@settings(derandomize=True)
def test_even_runs_keep_the_order_and_overshoot_by_less_than_their_first(weights, size):
    runs = even_runs(weights, size)
    assert [index for run in runs for index in run] == list(range(len(weights)))
    assert len(runs) <= math.ceil(sum(weights) / size)
    assert all(sum(weights[index] for index in run[1:]) < size for run in runs)


def test_gelu_is_one_kernel_in_a_fast_run_and_the_models_own_again_after_it(monkeypatch):
    model, calls, tanh = tiny.loaded("gpt2"), [], torch.tanh
    monkeypatch.setattr(torch, "tanh", lambda x: (calls.append(1), tanh(x))[1])
    mf.evaluate(model, tiny.texts(2))
    assert calls == []
    model(torch.tensor([[5, 6]]))
    assert len(calls) == 3


def test_the_shortcuts_do_less_work_and_any_other_hook_turns_them_off():
    model, problems = tiny.loaded("gpt2"), tiny.problems(60).with_examples(tiny.problems(3))
    mf.fourier_lens(model, problems[:1])
    fast, plain = both_ways(lambda: tokens_run(model, lambda: mf.fourier_lens(model, problems)))
    assert fast < plain / 2
    with backend_of(model).blocks[1].register_forward_hook(lambda *_: None):
        assert tokens_run(model, lambda: mf.fourier_lens(model, problems)) == plain


@pytest.mark.parametrize(("family", "changes"), [("mistral", {"sliding_window": 4}), ("gemma2", {"sliding_window": 4})])
def test_a_short_window_is_never_packed(family, changes):
    plain, tokenizer = tiny.plain(family, **changes)
    model = mf.load(plain, tokenizer=tokenizer)
    assert backend_of(model).prefixes(12) is None
    batch = tiny.problems().encode(model)
    last = plain(batch.tokens).logits[range(24), batch.attention_mask.sum(1) - 1]
    wanted = torch.nn.functional.cross_entropy(last, batch.answer_ids).item()
    assert mf.evaluate(model, tiny.problems()).loss == pytest.approx(wanted, abs=1e-4)


def test_a_long_answer_that_reaches_beyond_the_window_is_not_packed():
    plain, tokenizer = tiny.plain("mistral", sliding_window=40)
    model, prompts, losses = mf.load(plain, tokenizer=tokenizer), ["Total of 3:", "Total of 4:", "Total of 5:"], []
    answers = [" the" * 90, " the", " the"]  # Only the last row is held to the plain path.
    for prompt, answer in zip(prompts, answers, strict=True):
        tokens, start = torch.tensor(tokenizer.encode(prompt + answer)), len(tokenizer.encode(prompt))
        logits = plain(tokens[None]).logits[0, start - 1 : -1]
        losses.append(torch.nn.functional.cross_entropy(logits, tokens[start:], reduction="sum").item())
    assert mf.evaluate(model, mf.Problems(prompts, answers)).table["loss"].tolist() == pytest.approx(losses, abs=2e-3)


def test_a_rotary_scheme_that_depends_on_the_length_is_never_packed():
    config = tiny.plain("gemma3_text")[0].config
    assert families.shares_prefixes(config, 12)
    config.rope_parameters["full_attention"]["rope_type"] = "dynamic"
    assert not families.shares_prefixes(config, 12)


def test_alibi_is_never_packed():
    plain, tokenizer = tiny.plain("bloom")
    model = mf.load(plain, tokenizer=tokenizer)
    assert backend_of(model).prefixes(12) is None
    fast, slow = both_ways(lambda: mf.evaluate(model, tiny.problems()).loss)
    assert fast == pytest.approx(slow, abs=1e-4)


@pytest.mark.skipif(tiny.ON_VERSION_3, reason="a HookedTransformer is never packed")
def test_a_shortcut_that_would_be_wrong_is_caught_on_the_first_inputs(monkeypatch):
    plain, tokenizer = tiny.plain("mistral", sliding_window=3)
    model = mf.load(plain, tokenizer=tokenizer)
    wanted = mf.evaluate(model, tiny.problems()).loss
    monkeypatch.setattr(hugging_face, "shares_prefixes", lambda *_: True)
    with pytest.warns(mf.MechFourierWarning, match="run plainly"):
        assert mf.evaluate(model, tiny.problems()).loss == pytest.approx(wanted, abs=1e-5)


def test_a_batch_that_runs_out_of_memory_is_halved():
    def work(batch):
        if len(rows := batch.rows) > 2:
            raise torch.OutOfMemoryError
        return Tally({"total": torch.tensor(sum(rows))}, rows={"row": torch.tensor(rows)})

    total = Prompts(backend_of(tiny.loaded("gpt2")), [[9 - n, n] for n in range(9)]).total(work, "")
    assert total.sums["total"] == 36
    assert total.rows["row"].tolist() == list(range(9))

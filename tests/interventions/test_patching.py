import pytest
import torch

import mechfourier as mf
from mechfourier.models.backends import backend_of
from tests import tiny

MLP = "blocks.1.hook_mlp_out"


def hook_count(model):
    return sum(len(module._forward_hooks) + len(module._forward_pre_hooks) for module in backend_of(model).modules)


def double(**where):
    return mf.Intervention(lambda x: 2 * x, **({"sites": "mlp", "layers": 1} | where))


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("positions", ["last", [0, -2], "all"])
def test_each_row_of_a_padded_batch_equals_its_run_alone(family, side, positions):
    model, problems, edit = tiny.loaded(family), tiny.problems(12), double(positions=positions)
    batch = problems.encode(model, padding_side=side)
    assert not batch.attention_mask.all()
    hooks = edit.hooks(model, attention_mask=batch.attention_mask)
    by_hooks = model.run_with_hooks(batch.tokens, attention_mask=batch.attention_mask, fwd_hooks=hooks)
    with mf.patched(model, edit):
        called = model(batch.tokens, attention_mask=batch.attention_mask)
        cached = model.run_with_cache(batch.tokens, attention_mask=batch.attention_mask)[0]

    def by_hand(x, hook):
        x = x.clone()
        x[:, {"last": [-1], "all": slice(None)}[positions] if isinstance(positions, str) else positions] *= 2
        return x

    for row, real in enumerate(batch.attention_mask.bool()):
        alone = model.run_with_hooks(batch.tokens[row, real][None], fwd_hooks=[(MLP, by_hand)])[0]
        for logits in (by_hooks, called, cached):
            torch.testing.assert_close(logits[row, real], alone, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("prepend_bos", [False, True])
def test_last_is_never_padding_when_the_user_passes_strings(prepend_bos):
    plain, tokenizer = tiny.plain("gpt2")
    model, prompts = (
        mf.load(plain, tokenizer=tokenizer, prepend_bos=prepend_bos),
        ["Total of 3", "Total of 3 and 4. Answer:"],
    )
    with mf.patched(model, double()):
        together, alone = model(prompts)[0], model(prompts[0])[0]
    torch.testing.assert_close(together[: len(alone)], alone, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(alone, model(prompts[0])[0], atol=1e-3)


def test_the_users_own_generation_is_edited_at_every_new_token():
    model, seen = tiny.loaded("gpt2"), []
    with mf.patched(model, mf.Intervention(lambda x: (seen.append(len(x)), x)[1], sites="mlp", layers=0)):
        model.generate("Total of 3", max_new_tokens=3, do_sample=False, stop_at_eos=False, verbose=False)
    assert seen == [1, 1, 1]


def test_interventions_and_hooks_apply_in_order_and_nest():
    model, tokens = tiny.loaded("gpt2"), torch.arange(7, 12)[None]
    plus_one, times_two = (MLP, lambda x, hook: x + 1), double(positions="all")

    def output():
        return model.run_with_cache(tokens)[1][MLP]

    base = output()
    with mf.patched(model, plus_one, times_two):
        torch.testing.assert_close(output(), 2 * (base + 1))
    with mf.patched(model, times_two):
        with mf.patched(model, plus_one, times_two):
            torch.testing.assert_close(output(), 2 * (2 * base + 1))
        model.reset_hooks()
        torch.testing.assert_close(output(), 2 * base)
    assert torch.equal(output(), base)


@pytest.mark.parametrize("family", ["gpt2", "esm"])
@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_interruption_leaves_the_model_as_it_was(family, error):
    plain, tokenizer = tiny.plain(family)
    model, calls = mf.load(plain, tokenizer=tokenizer), []
    mf.evaluate(model, tiny.texts(2))
    model.add_hook(MLP, lambda x, hook: calls.append(1))
    model.train()
    before = hook_count(model), [w.requires_grad for w in model.parameters()]

    def fail(x):
        raise error

    with (
        pytest.raises(error),
        mf.patched(model, mf.zero_dims(3), (MLP, lambda x, hook: x), mf.Intervention(fail, layers=2)),
    ):
        mf.find_outliers(model, tiny.texts())
    assert (hook_count(model), [w.requires_grad for w in model.parameters()]) == before
    assert model.training
    calls.clear()
    model(torch.arange(7, 12)[None])
    assert calls == [1]


def test_a_model_in_train_mode_is_scored_without_dropout():
    plain, tokenizer = tiny.plain("bert")
    model = mf.load(plain, tokenizer=tokenizer)
    wanted = mf.evaluate(model, tiny.texts()).loss
    assert mf.evaluate(model.train(), tiny.texts()).loss == wanted


def test_the_users_hook_sees_every_input_once_in_order_and_knows_its_rows():
    model, problems, rows = tiny.loaded("gpt2"), tiny.problems(11), []

    def note(x, hook):
        batch = mf.current_batch(model)
        assert batch.attention_mask.shape == x.shape[:2]
        assert batch.attention_mask.sum(1).tolist() == problems[batch.rows].encode(model).attention_mask.sum(1).tolist()
        rows.extend(batch.rows)

    with mf.patched(model, (MLP, note)), mf.options(batch_size=4):
        mf.fourier_lens(model, problems)
    assert rows == list(range(11))


def test_the_users_hook_on_the_logits_reaches_the_score():
    model = tiny.loaded("gpt2")
    seven = model.tokenizer.convert_tokens_to_ids("7")
    with mf.patched(model, ("unembed.hook_out", lambda x, hook: x.index_fill(-1, torch.tensor([seven]), 99))):
        assert set(mf.evaluate(model, tiny.problems()).predictions) == {7}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: mf.high_pass(layers=[3]), "run from 0 to 2"),
        (lambda: mf.high_pass(layers=[]), "empty"),
        (lambda: mf.high_pass(sites="attention"), "'attn'"),
        (lambda: mf.high_pass(positions="first"), "'last'"),
        (lambda: mf.high_pass(positions=[50]), "only"),
        (lambda: mf.high_pass, "patched takes"),
        (lambda: ("blocks.9.hook_mlp_out", print), "No hook point"),
        (lambda: mf.Intervention(lambda x: x[..., :3]), "shape"),
    ],
)
def test_bad_input_is_explained_and_leaves_no_hook(make, message):
    model = tiny.loaded("gpt2")
    mf.evaluate(model, tiny.problems())
    before = hook_count(model)
    with pytest.raises(mf.InputError, match=message), mf.patched(model, double(), make()):
        mf.evaluate(model, tiny.problems())
    assert hook_count(model) == before

"""Interventions as values, their controls, and the gradients through them."""

import pickle
from dataclasses import FrozenInstanceError
from functools import partial

import pandas as pd
import pytest
import torch
from PIL import Image

import mechfourier as mf
from tests import tiny

TOKENS = torch.arange(7, 13)[None]


def different():
    problems = tiny.problems(12)
    return [
        mf.high_pass(),
        mf.high_pass(cutoff_period=5),
        mf.high_pass(convention="paper"),
        mf.high_pass(numbers=30),
        mf.high_pass(keep_mean=problems[:6]),
        mf.high_pass(keep_mean=problems[6:]),
        mf.low_pass(),
        mf.single_pass(5),
        mf.remove_periods([2, 5]),
        mf.steer(1, [5]),
        mf.steer(1, [10]),
        mf.zero_dims(3),
        mf.outliers.clamp_dims(3, 0.1),
        mf.outliers.clamp_dims(3, 0.1000001),
        mf.outliers.mean_dims(3, tiny.texts(1)),
        mf.outliers.mean_dims(3, tiny.texts(2)),
        mf.Intervention(partial(torch.mul, other=2)),
        mf.Intervention(partial(torch.mul, other=3)),
    ]


def test_interventions_that_differ_have_different_labels_and_provenance():
    model, scaled = tiny.loaded("gpt2"), [mf.Intervention(lambda x, by=by: by * x) for by in (2, 3)]
    labels = []
    for intervention in [*different(), *scaled, mf.Intervention(lambda x: x + 1), mf.Intervention(lambda x: x - 1)]:
        with mf.patched(model, intervention):
            labels += mf.evaluate(model, tiny.problems(1)).provenance["active"]
    assert len(set(labels)) == len(labels) == len(different()) + 4


def test_interventions_pickle_and_do_the_same_afterwards():
    model, others = tiny.loaded("gpt2"), tiny.problems(4)[2:]
    parts = [mf.remove_directions(torch.ones(64)), mf.patch_from(others, within=mf.remove_periods(5))]
    for intervention in [*different(), *parts]:
        again, losses = pickle.loads(pickle.dumps(intervention)), []
        for each in (intervention, again):
            with mf.patched(model, each):
                losses.append(mf.evaluate(model, tiny.problems(2)).loss)
        assert (repr(again), losses[0]) == (repr(intervention), losses[1])


def test_an_intervention_is_a_frozen_value():
    directions = torch.ones(64, dtype=torch.float64)
    cut, label = mf.remove_directions(directions), repr(mf.remove_directions(directions))
    directions[0] = 5
    assert repr(cut) == label != repr(mf.remove_directions(directions))
    assert len({mf.high_pass(), mf.high_pass(), mf.low_pass(), cut, mf.remove_directions(torch.ones(64))}) == 3
    for intervention in (cut, mf.high_pass(), mf.zero_dims(1), mf.Intervention(torch.neg)):
        with pytest.raises(FrozenInstanceError):
            intervention.layers = (0,)


@pytest.mark.parametrize("width", [7, 64])
def test_a_push_has_the_real_changes_length_and_no_favourite_direction(width):
    from mechfourier.core.edit import Edit
    from mechfourier.interventions.controls import Draws

    x = torch.randn(5, width, generator=torch.Generator().manual_seed(0))
    real = Edit((), lambda x, _: x.index_fill(-1, torch.tensor([2]), 0), "last")
    changes = torch.stack([push.function(x, None) - x for push in Draws(600).pushes(real)])
    torch.testing.assert_close(changes.norm(dim=-1), x[:, 2].abs().expand(600, -1), atol=1e-5, rtol=1e-4)
    units = changes[:, 0] / x[0, 2]
    assert units.mean(0).abs().max() < 4 / (600 * width) ** 0.5
    assert (units.square().mean(0) * width - 1).abs().max() < 0.3


def test_removal_leaves_nothing_along_the_directions_and_can_keep_the_mean():
    model, problems = tiny.loaded("gpt2"), tiny.problems(8)
    directions = torch.randn(3, 64, generator=torch.Generator().manual_seed(0)) * torch.tensor([[1e-9], [1], [1e4]])
    units = torch.nn.functional.normalize(directions, dim=1, eps=0)
    before = mf.activations(model, problems, layers=1)["resid", 1]
    for keep_mean, wanted in ((None, torch.zeros(3)), (problems, before.mean(0) @ units.T)):
        with mf.patched(model, mf.remove_directions(directions, sites="resid", layers=1, keep_mean=keep_mean)):
            after = mf.activations(model, problems, layers=1)["resid", 1]
        torch.testing.assert_close(after @ units.T, wanted.expand(8, -1), atol=1e-5, rtol=1e-4)
        assert torch.linalg.matrix_rank(after - before, atol=1e-4) == 3


def test_patching_within_a_filter_moves_those_periods_and_nothing_else():
    model, problems, others = tiny.loaded("gpt2"), tiny.problems(12)[:6], tiny.problems(12)[6:]
    basis, read = (
        mf.remove_periods([2, 5], hold=[]).basis(model),
        partial(mf.activations, model, layers=1, positions="b"),
    )
    own, source = read(problems)["resid", 1], read(others)["resid", 1]
    for given in (others, read(others)):
        swap = mf.patch_from(given, sites="resid", layers=1, positions="b", within=mf.remove_periods([2, 5], hold=[]))
        with mf.patched(model, swap):
            patched = read(problems)["resid", 1]
        torch.testing.assert_close(patched, own + (source - own) @ basis @ basis.T, atol=1e-5, rtol=1e-4)
    batch = problems.encode(model)
    by_hooks = model.run_with_hooks(batch.tokens, fwd_hooks=swap.hooks(model, problems=problems))
    last = by_hooks[range(6), batch.attention_mask.sum(1) - 1]
    with mf.patched(model, swap):
        loss = mf.evaluate(model, problems).loss
        with pytest.raises(mf.InputError, match="known only for problems"):
            model(batch.tokens)
    assert loss == pytest.approx(torch.nn.functional.cross_entropy(last, batch.answer_ids).item(), abs=1e-5)


def test_gradients_through_every_part_match_finite_differences():
    plain, tokenizer = tiny.plain("gpt2")
    model, source = mf.load(plain, tokenizer=tokenizer, dtype="float64"), mf.Problems(["Total of 3"], [3])
    generator = torch.Generator().manual_seed(0)
    start, step = torch.randn(2, 2, 64, dtype=torch.float64, generator=generator)

    def loss(weights):
        parts = [
            mf.Intervention(lambda x: x + weights[0], sites="embed"),
            mf.Intervention(lambda x: x * weights[1, :16], sites="head", layers=0, units=1),
            mf.Intervention(lambda x: x * weights[1, 16:18], sites="neuron", layers=0, units=[3, 4]),
            mf.remove_directions(weights, sites="mlp", layers=1),
            mf.patch_from(source, sites="attn", layers=2, within=weights[1]),
            mf.high_pass(layers=2),
            mf.zero_dims(3),
        ]
        with mf.patched(model, parts):
            return model(TOKENS)[0, -1].log_softmax(-1)[9]

    (gradient,) = torch.autograd.grad(loss(weights := start.clone().requires_grad_()), weights)
    by_difference = (loss(start + 1e-3 * step) - loss(start - 1e-3 * step)).item() / 2e-3
    assert (gradient * step).sum().item() == pytest.approx(by_difference, rel=2e-3)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("make", [tiny.loaded, tiny.rehooked])
def test_gradient_checkpointing_gives_the_right_gradient_or_a_message(make, reentrant):
    if make is tiny.loaded and tiny.ON_VERSION_3:
        pytest.skip("a HookedTransformer has no gradient checkpointing")
    if make is tiny.loaded:
        plain, tokenizer = tiny.plain("llama")
        model = mf.load(plain, tokenizer=tokenizer)
    else:
        model = make("llama")
    push = torch.zeros(64, requires_grad=True)
    add = mf.Intervention(lambda x: x + push, sites="mlp", layers=1)
    with mf.patched(model, add):
        loss = model(TOKENS).square().sum()
    (wanted,) = torch.autograd.grad(loss, push)
    model.original_model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.original_model.train()
    with mf.patched(model, add):
        model(TOKENS).square().sum().backward()
        loss = model(TOKENS).square().sum()
    torch.testing.assert_close(push.grad, wanted)
    with pytest.raises(mf.MechFourierError, match="inside the `with"):
        loss.backward()


def test_patches_from_different_images_or_tables_have_different_labels():
    images = [[Image.new("RGB", (4, 4), colour)] for colour in ("red", "blue")]
    tables = [pd.DataFrame({"text": [text]}) for text in ("a", "b")]
    assert len({repr(mf.patch_from(source)) for source in images + tables + images}) == 4


def test_functions_that_differ_only_in_a_setting_have_different_labels():
    def rounding_to(dtype):
        return lambda x: x.to(dtype).float()

    functions = [rounding_to(torch.float16), rounding_to(torch.bfloat16), *(torch.nn.Hardtanh(-n, n) for n in (1, 2))]
    sources = [mf.Problems(["1 + 2 ="], [3], operands=[pair]) for pair in ((1, 2), (2, 1))]
    assert len({*map(repr, map(mf.Intervention, functions)), *map(repr, map(mf.patch_from, sources))}) == 6


def test_directions_and_data_are_taken_in_the_forms_that_users_have():
    model, problems = tiny.loaded("gpt2"), tiny.problems(3)
    rows = torch.randn(2, tiny.WIDTH, generator=torch.Generator().manual_seed(0))
    assert mf.remove_directions(rows.numpy()[::-1]) == mf.remove_directions(rows.flip(0))
    assert mf.patch_from(iter(["Total"])) == mf.patch_from(["Total"])
    with pytest.raises(mf.InputError, match="not ActivationCache"):
        mf.patch_from(model.run_with_cache("Total")[1])
    with pytest.raises(mf.InputError, match="not Activations"):
        mf.remove_directions(rows, keep_mean=mf.activations(model, problems))
    with pytest.raises(mf.InputError, match="the tensor alone"):
        mf.Intervention(lambda x, hook: x)


def test_exported_hooks_find_each_prompts_end_in_an_analysis():
    model, problems, flip = tiny.loaded("gpt2"), tiny.problems(12), mf.Intervention(torch.neg)
    assert not problems.encode(model).attention_mask.all()
    table = mf.sweep(model, problems, {"itself": flip, "hooks": flip.hooks(model)}, controls=0).table
    assert table["loss"][2] == pytest.approx(table["loss"][1], abs=1e-6)

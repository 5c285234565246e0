"""`mf.sweep` against one `run_with_hooks` for each condition, and its controls against nulls and planted causes."""

from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from torch.nn.functional import cross_entropy

import mechfourier as mf
from mechfourier.interventions.controls import Draws
from mechfourier.models.backends import backend_of
from mechfourier.study.trials import Binder
from tests import tiny
from tests.study.test_activations import token_rows

DIRECTIONS = torch.randn(5, tiny.WIDTH, generator=torch.Generator().manual_seed(0))
PROJECTOR = torch.linalg.pinv(DIRECTIONS) @ DIRECTIONS


def at(name, place, function):
    """A hook written by hand, for one unpadded row."""

    def hook(x, hook):
        x = x.clone()
        x[0, place] = function(x[0, place])
        return x

    return name, hook


def without(unit):
    return lambda x: x.index_fill(0, torch.tensor([unit]), 0)


@pytest.mark.parametrize("make", [tiny.loaded, tiny.rehooked])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_each_condition_equals_its_own_run_with_hooks(make, family):
    model, problems, others = make(family), tiny.problems(24)[:12], tiny.problems(24)[12:]
    rows, answers = token_rows(model, problems), problems.encode(model).answer_ids
    sources = [model.run_with_cache(ids[None])[1] for ids in token_rows(model, others)]
    operand = [mf.activations(model, part, positions="a").index["position"] for part in (problems, others)]
    cut, swap = mf.remove_directions(DIRECTIONS, sites="resid", layers=1), mf.patch_from(others, sites="attn", layers=2)
    conditions = {
        "cut": cut,
        "swap": swap,
        "both": [cut, swap],
        "head": mf.Intervention(torch.zeros_like, sites="head", layers=1, units=[2]),
        "neuron": mf.Intervention(torch.zeros_like, sites="neuron", layers=2, units=[7]),
        "embed": mf.Intervention(torch.neg, sites="embed"),
        "all": mf.Intervention(torch.neg, sites="mlp", layers=1, positions="all"),
        "within": mf.patch_from(others, sites="resid", layers=0, positions="a", within=DIRECTIONS),
        "hook": ("blocks.0.hook_mlp_out", lambda x, hook: 2 * x),
    }

    def by_hand(row):
        attn, resid = "blocks.2.hook_attn_out", "blocks.0.hook_resid_post"
        cut = at("blocks.1.hook_resid_post", -1, lambda x: x - x @ PROJECTOR)
        swap, source = at(attn, -1, lambda _: sources[row][attn][0, -1]), sources[row][resid][0, operand[1][row]]
        return {
            "intact": [],
            "cut": [cut],
            "swap": [swap],
            "both": [cut, swap],
            "head": [at("blocks.1.attn.hook_z", -1, without(2))],
            "neuron": [at("blocks.2.mlp.hook_post", -1, without(7))],
            "embed": [at("blocks.0.hook_resid_pre", -1, torch.neg)],
            "all": [at("blocks.1.hook_mlp_out", slice(None), torch.neg)],
            "within": [at(resid, operand[0][row], lambda x: x + (source - x) @ PROJECTOR)],
            "hook": [conditions["hook"]],
        }

    with torch.no_grad():
        logits = [
            torch.cat([model.run_with_hooks(ids[None], fwd_hooks=hooks)[:, -1] for hooks in by_hand(row).values()])
            for row, ids in enumerate(rows)
        ]
    wanted = [float(cross_entropy(own, answers)) for own in torch.stack(logits, dim=1)]
    assert min(abs(loss - wanted[0]) for loss in wanted[1:]) > 2e-5  # Or a condition that did nothing would pass.
    for batch_tokens in (50, 1024):
        with mf.options(batch_tokens=batch_tokens):
            table = mf.sweep(model, problems, conditions, controls=0).table
        assert table["condition"].tolist() == list(by_hand(0))
        assert table["loss"].tolist() == pytest.approx(wanted, abs=5e-6)
        assert table["damage"].tolist() == pytest.approx([loss - wanted[0] for loss in wanted], abs=5e-6)


@pytest.mark.parametrize("family", ["gpt2", "llama", "bert"])
def test_heads_neurons_and_the_embedding_are_what_hugging_face_computes_with(family):
    """A hook point can be a mere copy, whose edit reaches nothing. Changing the weights instead cannot be."""
    model, texts = tiny.loaded(family), tiny.texts(2)
    conditions = {
        site: mf.Intervention(torch.zeros_like, sites=site, layers=1, units=[2], positions="all")
        for site in ("head", "neuron")
    }
    losses = mf.sweep(model, texts, conditions, controls=0).table["loss"]
    paths = {
        "gpt2": ("transformer.h.1.attn.c_proj", "transformer.h.1.mlp.c_proj"),
        "llama": ("model.layers.1.self_attn.o_proj", "model.layers.1.mlp.down_proj"),
        "bert": ("bert.encoder.layer.1.attention.output.dense", "bert.encoder.layer.1.output.dense"),
    }
    for loss, path, inputs in zip(losses[1:], paths[family], (slice(32, 48), 2), strict=True):
        plain, tokenizer = tiny.plain(family)
        weight = plain.get_submodule(path).weight.data
        (weight if family == "gpt2" else weight.T)[inputs] = 0
        assert loss == pytest.approx(mf.evaluate(mf.load(plain, tokenizer=tokenizer), texts).loss, abs=2e-6)
        assert abs(loss - losses[0]) > 1e-5


@pytest.mark.parametrize("kind", ["bert", "gpt2", "vit", "classifier"])
def test_stacked_conditions_on_texts_and_images_equal_one_evaluation_each(kind):
    if kind == "vit":
        plain, processor = tiny.vit()
        model, rng = mf.load(plain, tokenizer=processor), np.random.default_rng(0)
        data = [Image.fromarray(rng.integers(0, 256, (16, 16, 3), dtype=np.uint8)) for _ in range(3)]
    elif kind == "classifier":
        plain, tokenizer = tiny.plain("llama", "ForSequenceClassification")
        model, data = mf.load(plain, tokenizer=tokenizer), mf.data.Labelled(["the ferry", "a", "of the b"], [0, 1, 1])
    else:
        model, data = tiny.loaded(kind), [text[:40] for text in tiny.texts(3)]
    conditions = {
        (site, layer): mf.Intervention(lambda x: 0.5 - x, sites=site, layers=layer, positions="all")
        for layer in (2, 0, 1)
        for site in ("attn", "resid", "ln2")
    }
    wanted = []
    for condition in conditions.values():
        with mf.patched(model, condition):
            wanted.append(mf.evaluate(model, data).loss)
    assert len({round(loss, 5) for loss in wanted}) >= 6
    assert mf.sweep(model, data, conditions, controls=0).table["loss"][1:].tolist() == pytest.approx(wanted, abs=1e-5)


def test_conditions_share_passes_and_join_at_their_own_layer():
    model, problems = tiny.loaded("gpt2"), tiny.problems(10)
    blocks, seen = backend_of(model).blocks, {0: [], 2: []}
    conditions = {n: mf.remove_directions(DIRECTIONS[n % 5], sites="mlp", layers=2 * (n >= 4)) for n in range(12)}
    mf.sweep(model, problems, conditions, controls=0)  # Past the check of the shortcuts.
    for layer, sizes in seen.items():
        forward = blocks[layer].forward
        vars(blocks[layer])["forward"] = lambda x, *a, f=forward, s=sizes, **k: (
            s.append(x.shape[:2].numel()),
            f(x, *a, **k),
        )[1]
    try:
        mf.sweep(model, problems, conditions, controls=0)
    finally:
        for layer in seen:
            del vars(blocks[layer])["forward"]
    tails = seen[0][1]  # After the prefixes, the intact model, and then every condition at once.
    assert (seen[0][2:], seen[2][2:]) == ([4 * tails], [12 * tails])


def test_p_values_are_calibrated_where_the_real_condition_is_a_random_draw():
    model, problems, generator = tiny.loaded("gpt2"), tiny.problems(6), torch.Generator().manual_seed(1)
    ranks = []
    for seed in range(120):
        real = mf.remove_directions(torch.randn(4, tiny.WIDTH, generator=generator), sites="mlp", layers=2)
        draws = mf.sweep(model, problems, {"real": real}, controls=19, seed=seed).draws
        losses = draws.set_index("control")["loss"]
        ranks.append(1 + int((losses["directions"] >= losses["real"]).sum()))
    assert stats.binomtest(ranks.count(1), len(ranks), 0.05).pvalue > 0.01
    assert stats.chisquare(np.bincount((np.array(ranks) - 1) // 4, minlength=5)).pvalue > 0.01


def test_a_planted_cause_gets_the_smallest_p_value_and_an_unused_one_does_not():
    model, problems = tiny.planted_periods([2, 5, 8, 40])
    conditions = {
        "used": mf.remove_directions(torch.eye(128)[16:32], sites="mlp", layers=1),
        "unused": mf.remove_directions(torch.eye(128)[100:116], sites="mlp", layers=1),
        "periods": mf.remove_periods([5, 8, 40]),
    }
    result = mf.sweep(model, problems, conditions)
    table = result.table.set_index("condition")
    assert table["p_value"].tolist()[1:] == [1 / 30, 1.0, 1 / 30]  # Two findings among three need 0.033.
    assert table["verdict"].tolist()[1:] == ["found", "not found", "found"]
    assert table.loc["unused", "damage"] == pytest.approx(0, abs=1e-6)
    assert table.loc["used", "accuracy_change_high"] < -0.5
    counts = result.draws.groupby(["condition", "control"]).size()
    assert counts["periods"].to_dict() == {"components": 29, "directions": 29, "push": 29, "real": 1}
    assert "unused" not in counts
    assert "The effect of unused is not shown to beat the controls." in result.summary()


def test_the_real_condition_is_ranked_on_the_same_examples_as_its_draws():
    model, problems, cut = tiny.loaded("gpt2"), tiny.problems(128), mf.remove_directions(DIRECTIONS, layers=2)
    swap = mf.patch_from(problems[::-1], sites="mlp", layers=2)
    whole = mf.sweep(model, problems, {"cut": cut, "swap": swap}, controls=3, direction="rise")
    swap = mf.patch_from(problems[::-1][::2], sites="mlp", layers=2)
    part = mf.sweep(model, problems[::2], {"cut": cut, "swap": swap}, controls=3, direction="rise")
    assert whole.draws["loss"].tolist() == pytest.approx(part.draws["loss"].tolist(), abs=1e-5)
    assert whole.table["p_value"][1:].tolist() == part.table["p_value"][1:].tolist()
    assert whole.table["loss"][1] != pytest.approx(part.table["loss"][1], abs=1e-4)


@pytest.mark.parametrize(
    "make", [partial(mf.Intervention, torch.zeros_like), partial(mf.patch_from, tiny.problems(12)[6:])]
)
def test_a_head_is_set_against_every_other_head_once(make):
    model, problems = tiny.loaded("gpt2"), tiny.problems(6)
    heads = {(layer, head): make(sites="head", layers=layer, units=head) for layer in range(3) for head in range(4)}
    losses = mf.sweep(model, problems, heads, controls=0).table["loss"][1:]
    result = mf.sweep(model, problems, {"one": heads[1, 2]}, controls=19, direction="rise")
    assert sorted(result.draws.query("control != 'push'")["loss"]) == pytest.approx(sorted(losses), abs=1e-5)
    if result.table["control"][1] == "units":
        assert result.table["p_value"][1] == pytest.approx((losses >= losses.iloc[6]).mean())


def test_a_metric_gets_its_paired_change():
    model, problems, cut = tiny.loaded("gpt2"), tiny.problems(6), mf.remove_directions(DIRECTIONS)
    table = mf.sweep(
        model, problems, {"cut": cut}, controls=0, metric=lambda x, y: cross_entropy(x, y, reduction="none")
    ).table
    for name in ("", "_low", "_high"):
        assert table[f"metric_change{name}"].tolist() == pytest.approx(table[f"damage{name}"].tolist(), abs=1e-6)


@pytest.mark.parametrize(
    ("conditions", "options", "message"),
    [
        ([mf.high_pass()], {}, "must map names"),
        ({"intact": mf.high_pass()}, {}, "always the first row"),
        ({"a": mf.high_pass}, {}, "sweep takes"),
        ({"a": mf.high_pass()}, {"controls": 10**6}, "the limit is 1,279"),
        ({"a": mf.remove_directions(torch.ones(3))}, {}, "3 wide"),
        ({"a": mf.patch_from(tiny.problems(3))}, {}, "each of 3 rows"),
        ({"a": mf.patch_from(tiny.problems(12)[6:], positions="all")}, {}, "equal length"),
        ({"a": mf.Intervention(torch.neg, sites="head", units=4)}, {}, "run from 0 to 3"),
    ],
)
def test_bad_input_is_explained(conditions, options, message):
    with pytest.raises(mf.InputError, match=message):
        mf.sweep(tiny.loaded("gpt2"), tiny.problems(6), conditions, **options)


def test_conditions_that_join_late_run_on_images_under_an_active_edit():
    plain, processor = tiny.vit()
    model, rng = mf.load(plain, tokenizer=processor), np.random.default_rng(0)
    images = [Image.fromarray(rng.integers(0, 256, (16, 16, 3), dtype=np.uint8)) for _ in range(3)]
    conditions = {layer: mf.Intervention(torch.neg, sites="mlp", layers=layer, positions=0) for layer in range(3)}
    with mf.patched(model, mf.patch_from(images[::-1], sites="attn", layers=0, positions=0)):
        stacked = mf.sweep(model, images, conditions, controls=0).table["loss"]
        with mf.options(fast=False):
            apart = mf.sweep(model, images, conditions, controls=0).table["loss"]
    assert stacked[1:].min() > 1e-5
    assert stacked.tolist() == pytest.approx(apart.tolist(), abs=1e-6)


def test_the_control_of_two_removals_takes_out_as_many_directions_as_they_do():
    def rank_of_control(*directions):
        cuts = [mf.remove_directions(own, sites="resid", layers=1) for own in directions]
        (draw,) = Binder(backend_of(tiny.loaded("gpt2"))).own_controls(cuts, Draws(1))["directions"]
        kept = torch.eye(tiny.WIDTH, dtype=torch.float64)
        for edit in draw:
            kept = edit.function(kept, edit.points[0])
        return int(torch.linalg.matrix_rank(torch.eye(tiny.WIDTH) - kept, atol=1e-6))

    assert rank_of_control(DIRECTIONS[:2], DIRECTIONS[2:4]) == 4
    assert rank_of_control(DIRECTIONS[:2], DIRECTIONS[:2]) == 2


def test_a_patch_of_some_directions_in_a_head_is_set_against_random_directions():
    swap = mf.patch_from(tiny.problems(8)[4:], sites="head", layers=1, units=[2], within=DIRECTIONS[:, :16])
    draws = mf.sweep(tiny.loaded("gpt2"), tiny.problems(4), {"swap": swap}, controls=2).draws
    assert draws["control"].tolist() == ["real", "units", "units", "directions", "directions", "push", "push"]
    assert draws["loss"].is_unique


def test_the_number_space_reaches_the_filters_and_the_scores():
    model, problems = tiny.loaded("gpt2"), mf.addition(operands=range(10)).train[:8]
    spaced, idle = [f" {n}" for n in range(20)], ("blocks.0.hook_mlp_out", lambda x, hook: x)

    def losses(condition, **options):
        return mf.sweep(model, problems, {"it": condition}, controls=0, **options).table["loss"].tolist()

    own = mf.remove_periods(2, numbers=spaced)
    wanted = pytest.approx(losses(own), abs=1e-6)
    assert losses(mf.remove_periods(2), numbers=spaced) == wanted
    assert losses([mf.remove_periods(2), idle], numbers=spaced) == wanted
    assert losses([own, idle]) == wanted
    assert losses(mf.patch_from(problems, within=own)) == pytest.approx([losses(own)[0]] * 2, abs=1e-6)


def test_in_half_precision_a_condition_is_ranked_in_the_same_batches_as_its_draws():
    """Rounding depends on the batch. The batch's size stands in for it here, since that is the same on any machine."""
    plain, tokenizer = tiny.plain("gpt2")
    evidence = mf.Study(mf.load(plain.bfloat16(), tokenizer=tokenizer), tiny.problems(70)).weigh(
        {"nothing": mf.Intervention(torch.clone, sites="resid", layers=2)},
        controls=2,
        observe={"size": lambda logits, targets: torch.full([len(logits)], float(len(logits)))},
        measure="size",
        direction="rise",
    )
    assert evidence.scores["nothing"]["size"].min() > 64
    assert evidence.draws()["size"].tolist() == [64] * 3

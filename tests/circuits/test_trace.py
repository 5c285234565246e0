"""`mf.trace` against hooks on plain Hugging Face models, one pair at a time; on a planted circuit; and on nulls."""

import random
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from transformer_lens.patching import get_act_patch_attn_head_out_all_pos

import mechfourier as mf
from mechfourier.circuits.search import recovery_by_size, smallest_enough
from tests import planted_adder, tiny
from tests.circuits.prompts import indirect_objects

MODULES = {
    "gpt2": {"heads": "transformer.h.{}.attn.c_proj", "neurons": "transformer.h.{}.mlp.c_proj"},
    "llama": {"heads": "model.layers.{}.self_attn.o_proj", "neurons": "model.layers.{}.mlp.down_proj"},
}


def ragged_pairs(plain, count=6):
    """Prompts of several lengths with one start, whose sources differ in two tokens. Each answer suits its prompt."""
    rng, rows, others, spans = random.Random(0), [], [], []
    for row in range(count):
        start, end = [5, 6, 7, *rng.sample(range(8, 90), row % 3)], rng.sample(range(8, 90), 1 + row % 2)
        rows.append([*start, *rng.sample(range(8, 50), 2), *end])
        others.append([*start, *rng.sample(range(50, 90), 2), *end])
        spans.append((len(start), len(start) + 2))
    with torch.no_grad():
        shifts = [plain(torch.tensor(pair)).logits[:, -1].diff(dim=0)[0] for pair in zip(rows, others, strict=True)]
    problems = mf.Problems.from_tokens(rows, [int(own.argmin()) for own in shifts], spans={"middle": spans})
    return problems, mf.Problems.from_tokens(others, [int(own.argmax()) for own in shifts], spans={"middle": spans})


def by_hand(plain, family, over, problems, sources, layer, unit, position):
    """One unit's estimate and recovery."""
    if over == "layers":
        module, columns = MODULES[family]["heads" if unit == "attn" else "neurons"], slice(None)
    else:
        module, columns = MODULES[family][over], slice(16 * unit, 16 * unit + 16) if over == "heads" else [unit]

    def gap(row, tokens, change):
        with plain.get_submodule(module.format(layer)).register_forward_pre_hook(lambda _, args: change(args[0])):
            logits = plain(torch.tensor([tokens])).logits[0, -1]
        return logits[sources.answers[row]] - logits[problems.answers[row]]

    totals = torch.zeros(3)
    for row, (tokens, others) in enumerate(zip(problems.tokens, sources.tokens, strict=True)):
        seen = []
        theirs, ours = gap(row, others, seen.append), gap(row, tokens, seen.append)
        mask = torch.zeros_like(seen[0], dtype=torch.bool)
        places = {"last": slice(-1, None), "all": slice(None), "middle": slice(*problems.span("middle")[row])}
        mask[0, places.get(position, slice(-2, -1)), columns] = True
        first_order = ((seen[0] - seen[1]) * torch.autograd.grad(ours, seen[1])[0])[mask].sum()
        patched = gap(row, tokens, lambda x, mask=mask, source=seen[0]: torch.where(mask, source, x))
        totals += torch.stack([first_order, patched - ours, theirs - ours]).detach()
    return (totals[:2] / totals[2]).tolist()


@pytest.mark.parametrize(
    ("make", "family", "over", "positions"),
    [
        (tiny.loaded, "gpt2", "heads", "last"),
        (tiny.loaded, "llama", "heads", ["middle", -2, "last"]),
        (tiny.loaded, "llama", "neurons", "last"),
        (tiny.loaded, "gpt2", "layers", "all"),
        (tiny.rehooked, "llama", "heads", "last"),
        (tiny.rehooked, "gpt2", "neurons", "middle"),
    ],
)
def test_estimates_and_recoveries_equal_hooks_written_by_hand(make, family, over, positions):
    plain = tiny.plain(family)[0]
    problems, sources = ragged_pairs(plain)
    table = mf.trace(make(family), problems, sources, over=over, positions=positions, exact=4, controls=2).table
    assert table["recovery"].notna().tolist() == [True] * 4 + [False] * (len(table) - 4)
    assert table["recovery"][:4].abs().is_monotonic_decreasing
    assert table["estimate"][:4].abs().min() >= table["estimate"][4:].abs().max() > 0
    for row in table.iloc[[0, 1, 3, 5, -1]].itertuples():
        estimate, recovery = by_hand(plain, family, over, problems, sources, row.layer, row.unit, row.position)
        assert row.estimate == pytest.approx(estimate, abs=1e-4)
        assert row.Index >= 4 or row.recovery == pytest.approx(recovery, abs=1e-4)


@pytest.mark.parametrize(
    "make",
    [partial(tiny.loaded, "llama"), partial(tiny.folded, "llama"), tiny.toy],
    ids=["loaded", "folded", "built"],
)
def test_recoveries_equal_transformer_lens_own_patches(make):
    """Each pair is given to TransformerLens alone, so it sees no padding. The Llama has grouped queries."""
    model = make(n_ctx=9, d_vocab=90, d_vocab_out=90) if make is tiny.toy else make()
    problems, sources = ragged_pairs(lambda tokens: SimpleNamespace(logits=model(tokens)), count=5)
    table = mf.trace(model, problems, sources, positions="all", exact=12, circuit=False).table.dropna()
    gains, spread = 0, 0
    for ours, theirs, own, other in zip(
        problems.tokens, sources.tokens, problems.answers, sources.answers, strict=True
    ):
        gap = partial(lambda logits, own, other: logits[0, -1, other] - logits[0, -1, own], own=own, other=other)
        with torch.no_grad():
            (logits, cache), tokens = model.run_with_cache(torch.tensor([theirs])), torch.tensor([ours])
            gains += get_act_patch_attn_head_out_all_pos(model, tokens, cache, gap) - (before := gap(model(tokens)))
        spread += gap(logits) - before
    assert len(table) == gains.numel()
    wanted = (gains / spread)[table["layer"].tolist(), table["unit"].tolist()]
    assert table["recovery"].tolist() == pytest.approx(wanted.tolist(), abs=1e-4)


def sums(shift):
    """Sums whose sources have the same tens digit, so that the answers differ in their second digit."""
    pairs = [(a + shift, b) for a in range(10, 40, 10) for b in range(10, 50) if b % 10 < 6][::3]
    return mf.Problems([planted_adder.TEMPLATE.format(a=a, b=b) for a, b in pairs], map(sum, pairs))


def test_a_planted_circuit_is_found_and_given_back_as_a_patch(tmp_path):
    model, problems, sources = planted_adder.digit_adder(), sums(0), sums(3)
    units = problems.at_digit(0), sources.at_digit(0)
    heads, whole = (mf.trace(model, *own, exact=3, controls=0) for own in (units, (problems, sources)))
    assert whole.table["estimate"].tolist() == pytest.approx(heads.table["estimate"].tolist())
    assert heads.provenance["digit"] == whole.provenance["digit"] == 0
    assert heads.circuit[["layer", "unit"]].values.tolist() == [[1, 0]]  # It carries the waves of the units.
    assert heads.table["recovery"][0] == pytest.approx(1, abs=0.02)

    found = mf.trace(model, *units, over="neurons")
    assert set(found.circuit["layer"]) == {2}
    assert found.circuit["unit"].max() < 20
    test, curve = found.test.iloc[0], found.curve.set_index("size")["recovery"]
    assert curve[test["size"]] >= 0.8 > curve[test["size"] - 1]
    assert (test["verdict"], test["follow"]) == ("found", 1)
    assert test["recovery"] > 0.6 > 0.3 > test["control_recovery"]

    opened = mf.load_result(heads.save(tmp_path / "trace.safetensors"))
    for patch in (found.patch(), opened.patch(1)):
        with mf.patched(model, patch):
            assert mf.evaluate(model, units[0]).predictions == units[1].targets
    assert [len(own.figures()) for own in (opened, found)] == [3, 2]
    assert opened.attention.groupby(["layer", "unit"])["attention"].sum().tolist() == pytest.approx([1] * 6)


def test_the_traces_of_all_the_periods_add_up_to_that_of_the_gap():
    model, pairs = planted_adder.digit_adder(), (sums(0), sums(3))

    def gains(period):
        found = mf.trace(model, *pairs, over="neurons", layers=2, period=period, exact=0, circuit=False)
        return found.table.set_index("unit")["estimate"].sort_index() * found.provenance["spread"]

    by_period = {period: gains(period) for period in planted_adder.PERIODS}
    assert sum(by_period.values()).tolist() == pytest.approx(gains(None).tolist(), abs=1e-3)
    for place, own in enumerate(by_period.values()):  # Each wave's cosine and sine have a neuron for either sign.
        assert own[own.index % 10 // 2 == place][:4].sum() == pytest.approx(own.sum(), rel=0.02)
    found = mf.trace(model, *pairs, over="neurons", period=5, controls=0)
    assert set(found.circuit["unit"]) <= {6, 7, 16, 17}
    assert "the wave of period 5" in found.summary()
    with pytest.raises(mf.InputError, match="the same at both answers"):
        mf.trace(model, sums(0), sums(2), period=2)


def test_one_head_of_four_cannot_beat_its_controls():
    found = mf.trace(planted_adder.digit_adder(), sums(0), sums(3), exact=1)
    assert found.test[["draws", "verdict"]].values.tolist() == [[11, "undecided"]]
    assert "too few draws" in found.summary()


def test_an_untrained_model_gives_no_circuit():
    task = mf.addition(operands=range(10, 20), templates="{a} + {b} =")
    for seed in range(3):
        plain, tokenizer = tiny.plain("gpt2", seed=seed)
        pairs = [row for row in range(20) if task.train.answers[row] != task.train.answers[row + 20]]
        with pytest.raises(mf.InputError, match="does not tell these pairs apart"):
            mf.trace(mf.load(plain, tokenizer=tokenizer), task.train[pairs], task.train[[row + 20 for row in pairs]])


@pytest.mark.parametrize("needed", [1, 5, 7, 37, 700, 901])
def test_the_search_finds_the_smallest_size_that_is_enough(needed):
    curve = recovery_by_size(lambda sizes: [0.8 * size / needed + 1e-9 for size in sizes], 900)
    assert smallest_enough(curve) == (needed if needed <= 900 else None)
    assert max(curve) <= 900
    assert len(curve) < 45


@pytest.mark.parametrize(
    ("sources", "options", "message"),
    [
        (["1 + 2 ="], {}, "takes two mf.Problems"),
        (mf.Problems(["1 + 3 ="] * 2, [4, 4]), {}, "one source for each"),
        (mf.Problems(["2 + 1 ="], [3]), {}, "answers are the same"),
        (mf.Problems(["1 + 3 makes ="], [4]), {"positions": "all"}, "cannot be lined up"),
        (mf.Problems(["1 + 3 ="], [4]), {"positions": [[1]]}, "spans="),
        (mf.Problems(["1 + 3 ="], [4]), {"period": 1}, "must be a number from 2"),
        (mf.Problems(["1 + 3 ="], [4]), {"period": 2, "numbers": 4}, "number space"),
        (mf.Problems(["1 + 3 ="], [4]), {"over": "head"}, "Choose from 'heads'"),
    ],
)
def test_bad_pairs_are_explained(sources, options, message):
    with pytest.raises(mf.InputError, match=message):
        mf.trace(tiny.loaded("gpt2"), mf.Problems(["1 + 2 ="], [3]), sources, **options)


@pytest.mark.real
def test_gpt2s_name_movers_come_out_on_top():
    table = mf.trace(mf.load("openai-community/gpt2"), *indirect_objects(16), circuit=False).table
    recovery = table.set_index(["layer", "unit"])["recovery"].dropna()
    assert set(recovery.nlargest(3).index) == {(9, 9), (9, 6), (10, 0)}
    assert recovery.idxmin() == (10, 7)

"""What a circuit's neurons compute, and which account of them wins."""

import math
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import chi2_contingency

import mechfourier as mf
from mechfourier.fourier.accounts.fits import best_terms, fit, named
from mechfourier.fourier.accounts.terms import accounts_of
from tests import planted_adder, tiny

FITTED, ROWS = 600, 800


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


@cache
def sampled(low, high):
    """Different pairs of operands, and the accounts' terms on them."""
    cells = torch.randperm((high - low) ** 2, generator=seeded())[:ROWS]
    a, b = low + cells // (high - low), low + cells % (high - low)
    return a, b, accounts_of(torch.stack([a, b], dim=1), FITTED)


def wave(values, period):
    return torch.cos(2 * math.pi * values / period + 1)


# Without a model.


@pytest.mark.parametrize("operands", [(10, 50), (0, 1000)])
def test_each_form_gets_its_simplest_name(operands):
    (a, b, accounts), ten, low = sampled(*operands), torch.randn(2, 10, generator=seeded()), sum(operands)
    planted = {
        ("wave", "a + b", "period 10"): wave(a + b, 10),  # Residues and a table contain it.
        ("wave", "a + b", "period 2"): (a + b) % 2,
        ("wave", "a − b", "period 2.5"): wave(a - b, 2.5),
        ("wave", "b", "period 25"): wave(b, 25),
        ("residues", "a", "units digit"): a % 10 == 3,
        ("residues", "a + b", "units digit"): torch.isin((a + b) % 10, torch.tensor([1, 2, 5])),
        ("residues", "a − b", "mod 7"): (a - b) % 7 == 2,
        ("residues", "a and b", "units digit"): ten[0, a % 10] + ten[1, b % 10],
        ("table", "a and b", "units digit"): (a % 10 < 3) & (b % 10 == 7),
        ("table", "a and b", "tens digit"): (a // 10 % 10 == 2) & (b // 10 % 10 % 3 == 1),
        ("range", "a + b", f"{low} to {low * 6 // 5 - 1}"): (low <= a + b) & (a + b < low * 6 // 5),
        ("carry", "a + b", "from the units"): a % 10 + b % 10 >= 10,
        ("carry", "a − b", "from the units"): a % 10 < b % 10,
        ("none", "", ""): torch.zeros(ROWS),
    }
    values = torch.stack([own.float() for own in planted.values()], dim=1)
    table = named(accounts, values + 0.2 * values.std(0) * torch.randn(values.shape, generator=seeded()), seeded())
    assert list(table[["kind", "of", "form"]].itertuples(index=False, name=None)) == list(planted)
    assert table["explained"][:-1].between(0.8, 0.99).all()  # The noise is 4% of the variance.


def test_noise_is_named_at_no_more_than_the_stated_rate():
    a, b, accounts = sampled(10, 50)
    noise = torch.randn(ROWS, 200, generator=seeded())
    for values in (noise, noise**9):  # The second has a few spikes, as real neurons do.
        table = named(accounts, values, seeded())
        assert (table["p_value"] <= 0.05).mean() < 0.09  # 5%, within the error of 200 neurons.
        assert set(table["kind"]) == {"none"}
    # Any network has arbitrary functions of its tokens, which beat shuffled pairs.
    for values in (noise[a], noise[a] + noise[50 + b], noise[a + b]):
        assert (named(accounts, values, seeded())["kind"] != "none").mean() <= 0.05


def test_a_form_is_scored_on_the_rows_that_were_not_fitted():
    a, b, accounts = sampled(10, 50)
    values = torch.cat([wave(a, 10)[:FITTED], wave(b, 10)[FITTED:]])[:, None]
    assert named(accounts, values, seeded())[["kind", "explained"]].values.tolist() == [
        ["none", pytest.approx(-1, 0.3)]
    ]


def test_a_sum_of_terms_is_fitted_with_as_many_and_from_the_fitted_rows_alone():
    a, b, accounts = sampled(10, 50)
    planted = {
        "waves": 3 + 2 * wave(a + b, 10) + wave(a, 5) + wave(a - b, 30) / 2,
        "tables": 3 + 2.0 * ((a + 2) % 10 < 4) + ((a + b) % 7 == 1) + ((a % 10 == 4) & (b % 10 == 8)),
    }
    values = torch.stack(list(planted.values()), dim=1)
    hidden = torch.cat([values[:FITTED], torch.full((ROWS - FITTED, 2), torch.nan)])
    for place, terms in enumerate(accounts.values()):
        chosen = best_terms(terms, hidden, 3)
        errors = [(fit(terms, chosen[:, :size], hidden) - values).abs().amax(0) for size in (2, 3)]
        assert errors[1][place] < 0.01 < 0.4 < min(errors[0][place], errors[1][1 - place])
        assert torch.allclose(fit(terms, chosen[:, :0], hidden), values[:FITTED].mean(0))


# Planted circuits.


@cache
def accounts_for(kind, change):
    if kind == "table":
        return mf.fourier.neuron_accounts(planted_adder.table_adder(), planted_adder.task("{a}+{b}="), change)
    model = planted_adder.digit_adder() if kind == "by digit" else planted_adder.circuit(kind)
    return mf.fourier.neuron_accounts(model, planted_adder.task(), change)


@pytest.mark.parametrize(
    ("planted", "change", "name", "winner"),
    [
        ("wave", "units", ("wave", "a + b"), "waves"),
        ("by digit", "units", ("wave", "a + b"), "waves"),  # Rectified, and read after the tens digit.
        ("residues", "units", ("residues", "a + b"), "tables"),
        ("table", "units", ("table", "a and b"), "tables"),
        ("range", "tens", ("range", "a + b"), "tables"),
        ("carry", "carry", ("carry", "a + b"), "tables"),
    ],
)
def test_a_planted_circuit_is_found_and_named_and_its_account_wins(planted, change, name, winner):
    found = accounts_for(planted, change)
    # A table's neuron fires for one pair of digits in a hundred. If no unfitted pair has those, it cannot be tested.
    fires = (found.values[found.provenance["fitted"] :].std(0) > 0).tolist()
    assert found.table[["kind", "of"]].values.tolist() == [list(name) if own else ["none", ""] for own in fires]
    assert sum(fires) > 0.9 * len(fires)
    assert found.verdict == winner
    assert found.summary().startswith(f"{winner.capitalize()} are the better account")
    test = found.test.iloc[0]
    assert (test["terms"], test["keeps"]) == (1, pytest.approx(1, abs=0.02))
    assert test["lead_low"] > 0.25
    assert found.kept["shuffled"].max() < 0.3
    assert found.kept.groupby("terms")["parameters"].nunique().eq(1).all()


def test_the_tens_are_read_where_they_are_predicted():
    found = accounts_for("by digit", "tens")
    assert found.table["neuron"].between(20, 39).all()  # They are silent at the other digit.
    assert found.table["explained"].min() > 0.7
    assert found.kept["keeps"].max() > 0.95


def test_what_is_kept_is_the_share_that_plain_hooks_give_on_pairs_that_were_not_fitted():
    """Both layers of the table are replaced at once."""
    model, task = planted_adder.table_adder(), planted_adder.task(planted_adder.SPELLED_OUT)
    traces = [mf.trace(model, *task.pairs(own), over="neurons", exact=0, controls=0) for own in ("units", "tens")]
    circuit = replace(traces[0], circuit=pd.concat([own.circuit[:4] for own in traces]).sample(frac=1, random_state=0))
    found = mf.fourier.neuron_accounts(model, task, circuit)
    fitted, pairs = found.provenance["fitted"], found.operands
    assert set(map(frozenset, pairs[:fitted].tolist())).isdisjoint(map(frozenset, pairs[fitted:].tolist()))
    rows = slice(-found.test["pairs"][0], None)
    tokens = torch.tensor(model.tokenizer([f"{a}+{b}=" for a, b in pairs[rows].tolist()])["input_ids"])
    right = torch.tensor(model.tokenizer.convert_tokens_to_ids([str(int(own)) for own in pairs[rows].sum(1)]))

    def log_odds(values, layers):
        def put(x, hook):
            own = found.table[found.table["layer"] == hook.layer()]
            x[:, -1, own["neuron"].tolist()] = values[rows][:, own.index.tolist()]
            return x

        hooks = [(f"blocks.{layer}.mlp.hook_post", put) for layer in layers]
        chances = model.run_with_hooks(tokens, fwd_hooks=hooks)[:, -1].double().softmax(1)
        return float(chances[range(len(right)), right].logit().mean())

    waves = accounts_of(pairs, fitted)["waves"]
    means = found.values[:fitted].mean(0).expand_as(found.values)
    by_waves = fit(waves, best_terms(waves, found.values, 1), found.values)
    reported = {(1, 2): found.kept.iloc[0], (2,): found.layers.set_index(["layer", "account"]).loc[2, "waves"]}
    for layers, row in reported.items():
        floor, stake = log_odds(means, layers), log_odds(means, []) - log_odds(means, layers)
        assert row["at_stake"] == pytest.approx(stake, abs=0.01)
        assert row["keeps"] == pytest.approx((log_odds(by_waves, layers) - floor) / stake, abs=0.01)


def test_an_account_gets_no_credit_for_what_the_rest_of_the_model_carries():
    found = mf.fourier.neuron_accounts(planted_adder.circuit("residues", backup=True), planted_adder.task())
    assert (found.test["means_accuracy"][0], found.verdict) == (1, "tables")
    assert found.kept["accuracy"].min() == 1
    assert found.kept["keeps"][0] < 0.8


@cache
def wave_trace():
    return mf.trace(planted_adder.circuit("wave"), *planted_adder.task().pairs("units"), over="neurons")


def test_neurons_that_do_nothing_have_no_account():
    idle = replace(wave_trace(), circuit=pd.DataFrame({"layer": [1, 2], "unit": [5, 50]}))
    found = mf.fourier.neuron_accounts(planted_adder.circuit("wave"), planted_adder.task(), idle)
    assert (found.verdict, set(found.table["kind"])) == ("neither", {"none"})
    assert found.kept["keeps"].isna().all()
    assert "does as well with them at their means" in found.summary()
    assert len(found.figures()) == 2


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"keeps": 0.4}, "under half"),
        ({"lead_low": -0.01}, "about as well"),
        ({"lead": 0.03}, "about as well"),
        ({"keeps": 1.5}, "about as well"),
        ({"verdict": "undecided"}, "shuffled operands"),
    ],
)
def test_a_winner_must_clear_every_bar(change, reason):
    found = accounts_for("wave", "units")
    short = replace(found, test=found.test.assign(**change))
    assert short.verdict == "neither"
    assert reason in short.summary()


def test_the_summary_says_where_the_loser_leads():
    found = accounts_for("wave", "units")
    assert "lead" not in found.summary()
    kept = found.kept.copy()
    kept.loc[(kept["account"] == "tables") & (kept["terms"] == 8), "keeps_low"] = 1.1
    assert "; tables lead with 8 terms." in replace(found, kept=kept).summary()


def test_an_untrained_model_gives_none():
    tokenizer, task = planted_adder.table_adder().tokenizer, planted_adder.task(planted_adder.SPELLED_OUT)
    model = mf.load(tiny.plain("gpt2", tokenizer=tokenizer)[0], tokenizer=tokenizer)
    with pytest.raises(mf.InputError, match=r"does not tell these pairs apart|found no circuit"):
        mf.fourier.neuron_accounts(model, task)
    some = replace(wave_trace(), circuit=pd.DataFrame({"layer": 2, "unit": range(60)}))
    found = mf.fourier.neuron_accounts(model, task, some)
    assert found.verdict == "neither"
    assert (found.table["kind"] != "none").mean() <= 0.05
    assert "cannot do this task" in found.notes[0]


def test_it_takes_problems_and_the_top_neurons_and_is_saved(tmp_path):
    pairs = planted_adder.PAIRS  # A whole grid in its order, with both (a, b) and (b, a).
    problems = mf.Problems([f"{a} + {b} =" for a, b in pairs], map(sum, pairs), operands=pairs)
    found = mf.fourier.neuron_accounts(planted_adder.circuit("wave"), problems, wave_trace(), top=4, controls=0)
    fitted, others = found.operands.tensor_split([found.provenance["fitted"]])
    assert set(map(frozenset, fitted.tolist())).isdisjoint(map(frozenset, others.tolist()))
    assert sorted(found.table["form"]) == ["period 10", "period 10", "period 5", "period 5"]
    assert (found.test["verdict"][0], found.verdict) == ("untested", "neither")
    opened = mf.load_result(found.save(tmp_path / "accounts.safetensors"))
    assert (opened.summary(), len(opened.figures()[1].data)) == (found.summary(), 4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"problems": mf.Problems(["1 + 2 ="], [3])}, "operands="),
        (lambda: {"problems": mf.addition(operands=range(990, 1030))}, "three digits"),
        (lambda: {"problems": mf.addition(operands=range(20))}, "168 unordered pairs"),
        (lambda: {"problems": planted_adder.task().train, "circuit": "units"}, "with a task"),
        (lambda: {"circuit": "hundreds"}, "change"),
        (lambda: {"circuit": replace(wave_trace(), provenance={"over": "heads"})}, "over neurons"),
        (lambda: {"circuit": replace(wave_trace(), circuit=pd.DataFrame())}, "found no circuit"),
        (lambda: {"circuit": replace(wave_trace(), circuit=pd.DataFrame({"layer": [1], "unit": 900}))}, "0 to 511"),
        (lambda: {"top": 0}, "top"),
        (lambda: {"sample": 100}, "sample"),
        (
            lambda: {
                "model": planted_adder.digit_adder(),
                "circuit": replace(wave_trace(), provenance=wave_trace().provenance | {"digit": None}),
            },
            "one digit",
        ),
    ],
)
def test_bad_input_is_refused(change, message):
    given = {"model": planted_adder.circuit("wave"), "problems": planted_adder.task(), "circuit": wave_trace()}
    with pytest.raises(mf.InputError, match=message):
        mf.fourier.neuron_accounts(**given | change())


# Real models.


@pytest.mark.real
def test_smollm2s_top_neurons_go_from_the_operands_digits_through_tables_to_the_sums():
    model, task = mf.load("HuggingFaceTB/SmolLM2-360M", device="cpu"), planted_adder.task()
    examples = mf.Problems(["23 + 45 =", "37 + 15 =", "12 + 29 =", "46 + 38 ="], [68, 52, 41, 84])
    task = replace(task, train=task.train.with_examples(examples), test=task.test.with_examples(examples))
    ours, theirs = task.pairs("units")
    ranked = mf.trace(model, ours[:32], theirs[:32], over="neurons", exact=0, circuit=False)
    found = mf.fourier.neuron_accounts(model, task, ranked, top=100, sample=480)
    keeps = found.kept.set_index(["terms", "account"])["keeps"]
    assert found.verdict == "neither"
    assert keeps[1, "tables"] > keeps[1, "waves"] + 0.1
    assert keeps[8].min() > 0.9 > 0.1 > found.kept["shuffled"].max()

    # The reference names a neuron by the last digit that explains half of it, or else by the pair of them.
    values, (a, b) = pd.DataFrame(found.values.numpy()), found.operands.T.numpy()
    digits = [a % 10, b % 10, (a + b) % 10, a % 10 * 10 + b % 10]
    of_a, of_b, of_sum, of_pair = (values.groupby(own).transform("mean").var() > values.var() / 2 for own in digits)
    names = np.select([of_a | of_b, of_sum, of_pair], ["operand", "sum", "pair"], "other")
    stage = np.digitize(found.table["layer"], [27, 29])
    counts = pd.crosstab(stage, names)[["operand", "pair", "sum"]].to_numpy().ravel()
    both = np.array([counts, [27, 12, 0, 6, 21, 2, 0, 10, 21]])
    assert chi2_contingency(both[:, both.any(0)]).pvalue > 0.05
    named_by_stage = pd.crosstab(found.table["kind"] + " of " + found.table["of"], stage)
    assert named_by_stage.idxmax()[:2].tolist() == ["residues of a and b", "table of a and b"]
    assert named_by_stage.loc["residues of a + b"].tolist() == pytest.approx([0, 0, 21], abs=5)

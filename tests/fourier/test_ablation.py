"""The ablation table and its controls."""

import pytest
import torch

import mechfourier as mf
from tests import tiny
from tests.fourier.planted import quiet_copier

MLP = "blocks.1.hook_mlp_out"
CONTROLS = ["directions", "components", "push"]


def test_the_table_is_the_filters_one_by_one():
    model, problems = tiny.loaded("gpt2"), tiny.problems()
    table = mf.ablate(model, problems, controls=0).table
    assert table[["removed", "sites", "rank"]].to_numpy().tolist() == [
        ["none", "none", 0],
        *([band, sites, rank] for band, rank in (("low", 6), ("high", 33)) for sites in ("both", "attn", "mlp")),
    ]
    with mf.patched(model, mf.low_pass(sites="attn")):
        assert table["loss"][5] == pytest.approx(mf.evaluate(model, problems).loss, abs=1e-5)
    assert table["damage"][5] == pytest.approx(table["loss"][5] - table["loss"][0])
    assert table["leakage"][5] == pytest.approx(mf.low_pass().leakage(model))
    assert table[["control_accuracy", "control_loss", "p_value"]].isna().all().all()


@pytest.mark.parametrize(("positions", "measured"), [("last", [-1]), ([-2], [-2]), ([1, -1], [1, -1]), ("all", [-1])])
def test_the_norm_is_measured_where_the_filter_acts(positions, measured):
    model, problems = tiny.loaded("gpt2"), tiny.problems(6)
    blur = mf.low_pass(sites="mlp", layers=1, positions=positions)
    tokens = [problems[row].encode(model).tokens for row in range(6)]
    outputs = torch.cat([model.run_with_cache(ids)[1][MLP][0, measured] for ids in tokens])
    share = ((outputs @ blur.basis(model)).norm() / outputs.norm()).item()
    with mf.options(batch_size=4):
        table = mf.ablate(model, problems, filters={"mine": blur}, controls=0).table
    assert table["norm_removed"][1] == pytest.approx(share, rel=1e-4)


def p_values(found, condition, kind):
    losses = found.draws[found.draws["removed"] == condition].groupby("control")["loss"].agg(list)
    return (1 + sum(loss >= losses["real"][0] for loss in losses[kind])) / (1 + len(losses[kind]))


def test_a_planted_period_is_found_and_an_unused_one_does_no_damage():
    model, problems = quiet_copier(2, size=60)
    filters = {"parity": mf.remove_periods(2), "unused": mf.remove_periods(5, hold=2)}
    found = mf.ablate(model, problems[:12], filters=filters)
    _, parity, unused = found.table.to_dict("records")
    assert [p_values(found, "parity", kind) for kind in CONTROLS] == [1 / 40, 1 / 30, 1 / 40]
    assert parity["damage_low"] > 2
    assert (abs(unused["damage"]) < 1e-5, unused["verdict"], unused["draws"]) == (True, "not found", 0)
    # Only 29 other components exist, which is too few for one finding among two conditions.
    assert parity["verdict"] == "undecided"
    alone = mf.ablate(model, problems[:12], filters={"parity": filters["parity"]})
    assert alone.table[["p_value", "verdict"]].iloc[1].tolist() == [0.05, "found"]
    assert alone.summary().startswith("Without parity in both modules the model gets 0.0% right")


def test_a_filter_that_is_itself_a_random_draw_gets_a_uniform_p_value():
    model = tiny.toy(n_layers=1, d_vocab=60, d_vocab_out=59)
    tokens = torch.randint(59, [8, 3], generator=torch.Generator().manual_seed(0))
    problems = mf.Problems.from_tokens(tokens, model(tokens)[:, -1].argmax(-1))
    filters = {str(k): mf.remove_periods(components=k, sites="resid") for k in range(1, 30)}
    found = mf.ablate(model, problems, filters=filters, controls=19)
    ranks = torch.tensor([p_values(found, name, "components") for name in filters])
    # The 29 are all the components, so their ranks among each other are uniform, and each sees 19 of the other 28.
    assert 1 <= (ranks <= 0.05).sum() <= 3
    assert ranks.mean().item() == pytest.approx(0.525, abs=0.04)
    assert "found" not in found.table["verdict"].tolist()


def test_the_columns_are_those_of_the_kept_draws_on_the_same_problems():
    model, problems, blur = tiny.loaded("gpt2"), tiny.problems(128), mf.high_pass(layers=2)
    found = mf.ablate(model, problems, filters={"low": blur}, controls=4)
    row, losses = found.table.iloc[1], found.draws.groupby("control")["loss"].agg(list)
    with mf.patched(model, blur):
        assert losses["real"] == pytest.approx([mf.evaluate(model, problems[::2]).loss], abs=1e-5)
    assert [len(set(losses[kind])) for kind in CONTROLS] == [4] * 3
    own = losses[row["control"]]
    assert row[["control_loss_min", "control_loss_max"]].tolist() == [min(own), max(own)]
    assert row["control_loss"] == pytest.approx(sum(own) / 4)
    assert (
        row["p_value"]
        == p_values(found, "low", row["control"])
        == max(p_values(found, "low", kind) for kind in CONTROLS)
    )


def test_numbers_reach_the_filters_that_have_none_of_their_own():
    model, problems = tiny.loaded("gpt2"), tiny.problems(6)
    filters = {"open": mf.low_pass(), "own": mf.low_pass(numbers=40)}
    assert mf.ablate(model, problems, filters=filters, numbers=30, controls=0).table["rank"].tolist() == [0, 25, 33]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"controls": 10**6}, "the limit is"),
        ({"control_examples": 8}, "at least 64"),
        ({"filters": {"mine": mf.low_pass()}, "layers": 1}, "give them to each filter"),
        ({"filters": {"mine": mf.steer(1, 5)}}, "must map names to filters"),
    ],
)
def test_bad_options_are_explained(options, message):
    with pytest.raises(mf.InputError, match=message):
        mf.ablate(tiny.loaded("gpt2"), tiny.problems(), **options)

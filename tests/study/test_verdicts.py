"""The rules for verdicts, on simulated draws, on true nulls, and on planted mechanisms."""

import numpy as np
import pytest
import torch
from scipy import stats

import mechfourier as mf
from mechfourier.core.verdicts import Contest, draw_in_rounds, judged, q_values
from mechfourier.study import Draws
from tests import tiny


def simulated(effects, rng, controls=None):
    contests = {name: Contest(effect, draws={"null": []}) for name, effect in enumerate(effects)}

    def draw(names, count):
        for name in names:
            own = contests[name].draws["null"]
            own += rng.normal(size=count - len(own)).tolist()

    draw_in_rounds(contests, draw, controls)
    return [columns["verdict"] for columns in judged(contests).values()], contests


def test_q_values_are_scipys():
    p = np.random.default_rng(0).uniform(size=30) ** 3
    assert q_values([*p, np.nan])[:-1] == pytest.approx(stats.false_discovery_control(p))


@pytest.mark.parametrize(("conditions", "results"), [(1, 1000), (6, 500), (40, 200)])
def test_under_a_null_at_most_one_result_in_twenty_names_a_finding(conditions, results):
    rng = np.random.default_rng(conditions)
    runs = [simulated(rng.normal(size=conditions), rng) for _ in range(results)]
    false = sum("found" in verdicts for verdicts, _ in runs)
    assert stats.binomtest(false, results, 0.05, alternative="greater").pvalue > 0.05
    assert np.mean([own.fewest_draws() for _, contests in runs for own in contests.values()]) < 19


def test_a_verdict_that_the_draws_cannot_reach_is_undecided():
    rng = np.random.default_rng(0)
    assert simulated([9, -9], rng, controls=19)[0] == ["undecided", "not found"]
    assert simulated([9, -9], rng)[0] == ["found", "not found"]
    verdicts, contests = simulated([9] + [-9] * 99, rng)
    assert (verdicts[0], contests[0].fewest_draws()) == ("undecided", 1279)


@pytest.mark.parametrize(("real", "null", "draws"), [(1, 0, 19), (6, 1, 23), (2, 4, 59), (1, 6, 139)])
def test_the_last_round_ends_at_the_first_count_that_gives_the_verdict(real, null, draws):
    effects, rng = [9] * real + [-9] * null, np.random.default_rng(0)
    verdicts, contests = simulated(effects, rng)
    assert (verdicts[0], contests[0].fewest_draws()) == ("found", draws)
    assert simulated(effects, rng, controls=draws - 1)[0][0] == "undecided"


@pytest.mark.parametrize("pool", [5, 40, 700])
def test_more_draws_keep_the_earlier_ones(pool):
    few, many = (Draws(count).subsets("key", range(pool), 1, [0]) for count in (3, 79))
    assert many[:3] == few
    assert len({own for (own,) in many} - {0}) == len(many) == min(79, pool - 1)


def test_sweeps_over_random_directions_find_nothing():
    model, problems, generator = tiny.loaded("gpt2"), tiny.problems(12), torch.Generator().manual_seed(2)
    named = 0
    for seed in range(20):
        directions = torch.randn(6, 4, tiny.WIDTH, generator=generator)
        conditions = {n: mf.remove_directions(own, sites="mlp", layers=2) for n, own in enumerate(directions)}
        named += "found" in mf.sweep(model, problems, conditions, seed=seed).table["verdict"].tolist()
    assert named <= 2


def test_a_planted_mechanism_among_forty_is_found():
    model, problems = tiny.planted_periods([2, 5, 8, 40])
    idle = {n: mf.remove_directions(torch.eye(128)[88 + n], sites="mlp", layers=1) for n in range(39)}
    conditions = idle | {"used": mf.remove_directions(torch.eye(128)[16:32], sites="mlp", layers=1)}
    table = mf.sweep(model, problems[::2], conditions).table
    assert table.query("verdict == 'found'")[["condition", "draws"]].values.tolist() == [["used", 799]]
    surveyed, tested = mf.Study(model, problems).survey(conditions)
    assert tested.found() == ["used"]
    assert tested.table()["draws"].max() == 19
    assert not set(surveyed.examples()["example"]) & set(tested.examples()["example"])


@pytest.mark.parametrize("metric", [None, lambda logits, targets: logits[range(len(targets)), targets]])
def test_a_patch_counts_towards_its_source(metric):
    model, problems = tiny.planted_periods([2, 5, 8, 40])
    corrupted = mf.Problems([*problems.prompts[1:], problems.prompts[0]], problems.answers)
    for data, source in ((corrupted, problems), (problems, corrupted)):
        patch = {"patch": mf.patch_from(source, sites="mlp", layers=1)}
        table = mf.sweep(model, data, patch, metric=metric).table
        assert table["accuracy"].tolist() == ([0, 1] if data is corrupted else [1, 0])
        assert table["verdict"][1] == "found" or (data is problems and metric is None)
    table = mf.sweep(
        model, corrupted, {"patch": mf.patch_from(problems, sites="mlp", layers=1)}, direction="rise"
    ).table
    assert (table["verdict"][1], table["p_value"][1], table["draws"][1]) == ("not found", 1, 0)


def test_too_few_draws_or_examples_are_named():
    model, problems = tiny.planted_periods([2, 5, 8, 40])
    used = {"used": mf.remove_directions(torch.eye(128)[16:32], sites="mlp", layers=1)}
    few, one = mf.sweep(model, problems, used, controls=3), mf.sweep(model, problems[:1], used)
    assert few.table["verdict"][1] == one.table["verdict"][1] == "undecided"
    assert "cannot be below 0.25" in few.notes[-1]
    assert "no interval" in one.notes[-1]


def test_a_sweep_over_two_axes_draws_a_heat_map():
    heads = [(layer, head) for layer in range(3) for head in range(4)]
    conditions = {(i, j): mf.Intervention(torch.zeros_like, sites="head", layers=i, units=j) for i, j in heads}
    result = mf.sweep(tiny.loaded("gpt2"), tiny.problems(4), conditions, controls=0)
    (trace,) = result.figure().data
    assert np.asarray(trace.z).flatten() == pytest.approx(result.table["damage"][1:].to_numpy(), rel=1e-2)

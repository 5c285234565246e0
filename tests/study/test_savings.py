"""What a study can spare: logits, repeated conditions, and a second pass for a change's size."""

import pytest
import torch

import mechfourier as mf
from mechfourier.models.backends.torch_internals import around_call
from mechfourier.study import Trial
from tests import tiny


def test_logits_can_be_asked_for_some_problems_alone():
    study, wanted = mf.Study(tiny.loaded("gpt2"), tiny.problems(9)), torch.arange(9) % 4 == 1

    def answer_logits(batch):
        return batch.logits.gather(1, batch.targets[:, None]).sum()

    with mf.options(batch_size=2):
        some = study.total(answer_logits, logits=wanted)
    torch.testing.assert_close(some, study.take([1, 5]).total(answer_logits, logits=True), atol=1e-5, rtol=0)


def test_one_condition_under_two_measures_runs_once_with_its_controls():
    study, vectors = mf.Study(tiny.loaded("gpt2"), tiny.problems(6)), []
    halve = mf.Intervention(lambda x: vectors.append(len(x)) or x / 2, sites="mlp", layers=1)
    study.weigh({"one": halve}, controls=2)
    once, vectors[:] = sum(vectors), []
    both = study.weigh({"one": halve, "other": Trial(halve, measure="accuracy")}, controls=2)
    assert sum(vectors) == once
    assert both.draws().groupby("condition")["loss"].agg(tuple).nunique() == 1


def test_the_size_of_a_change_comes_from_the_scoring_pass():
    halve = mf.Intervention(lambda x: x.mul_(0.5), sites="mlp")
    evidence = mf.Study(tiny.loaded("gpt2"), tiny.problems(6)).weigh({"half": halve}, controls=0, sizes=True)
    lost, met = evidence.scores["half"]["squares"].sum(0)
    assert lost / met == pytest.approx(0.25)


def tokens_through(model, layer, work):
    """What some work gives, and how many vectors one block's MLP was run on. A hook would turn the shortcuts off."""
    counts = []

    def counted(call, args, kwargs):
        counts.append(args[0].shape[:2].numel())
        return call(*args, **kwargs)

    with around_call(model.blocks[layer].mlp, counted):
        return work(), sum(counts)


@pytest.mark.parametrize("positions", ["last", "all"])
def test_sweeps_that_reuse_run_neither_the_prefixes_nor_the_intact_pass_nor_the_source_again(positions):
    model = tiny.loaded("gpt2")
    problems, source = (mf.Problems([f"{a} + {n} =" for a in range(1, 7)], range(6)) for n in (2, 3))
    study = mf.Study(model, problems)

    def patch(layer):
        patches = {
            head: mf.patch_from(source, sites="head", layers=layer, units=head, positions=positions) for head in (0, 1)
        }
        return study.sweep(patches, controls=0).table["loss"].tolist()

    wanted = [patch(layer) for layer in (1, 2, 1)]
    with study.reusing():
        first = [patch(layer) for layer in (1, 2)]
        again, tokens = tokens_through(model, 0, lambda: patch(1))
        with mf.patched(model, mf.zero_dims(3)):
            changed = patch(1)
    assert [*first, again] == [pytest.approx(own, abs=1e-5) for own in wanted]
    assert tokens == 0 < tokens_through(model, 0, lambda: patch(1))[1]
    with mf.patched(model, mf.zero_dims(3)):
        assert changed == pytest.approx(patch(1), abs=1e-5) != wanted[0]


def test_rounds_of_draws_run_no_more_than_the_same_draws_at_once():
    model, problems = tiny.planted_periods([2, 5, 8, 40])
    used = {"used": mf.remove_directions(torch.eye(128)[16:32], sites="mlp")}
    mf.sweep(model, problems, used)
    at_once, wanted = tokens_through(model, 0, lambda: mf.sweep(model, problems, used, controls=19))
    in_rounds, tokens = tokens_through(model, 0, lambda: mf.sweep(model, problems, used))
    assert tokens == wanted
    assert in_rounds.draws["loss"].tolist() == pytest.approx(at_once.draws["loss"].tolist(), abs=1e-4)

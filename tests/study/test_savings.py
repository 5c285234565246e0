"""What a study can spare: logits, repeated conditions, and a second pass for a change's size."""

import pytest
import torch

import mechfourier as mf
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

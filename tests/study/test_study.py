"""`mf.Study`'s readings against one unpadded run for each example, and its splits."""

import pytest
import torch
from torch.nn.functional import cross_entropy

import mechfourier as mf
from mechfourier.study import Tally
from tests import tiny

RAGGED = [text[: 30 + 17 * row] for row, text in enumerate(tiny.texts(5))]
KINDS = pytest.mark.parametrize("make", [tiny.loaded, tiny.rehooked])


def one_by_one(study):
    return [torch.tensor([list(ids)]) for ids in study.token_ids]


@KINDS
@pytest.mark.parametrize("data", [RAGGED, tiny.problems(9)])
@pytest.mark.parametrize("positions", ["last", "all", (1, -2)])
def test_a_total_is_the_sum_over_whole_runs(make, data, positions):
    study = mf.Study(make("llama"), data)
    places = {"last": [-1], "all": slice(None)}.get(positions, list(positions))
    rows = one_by_one(study)
    states = [study.model.run_with_cache(ids)[1]["blocks.1.hook_resid_post"][0, places].detach() for ids in rows]

    def tallied(batch):
        x = batch["resid", 1]
        tokens = [own.tolist() for own in batch.by_row(batch.token_ids)]
        by_row = torch.stack([own.sum(0) for own in batch.by_row(x)])
        return Tally({"sum": x.sum(0)}, {"top": x.amax(0)}, {"own": by_row}, {"tokens": tokens})

    for batch_tokens in (40, 1024):
        with mf.options(batch_tokens=batch_tokens):
            total = study.total(tallied, layers=1, positions=positions)
        torch.testing.assert_close(total.sums["sum"], torch.cat(states).sum(0).double(), atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(total.maxima["top"], torch.cat(states).amax(0), atol=1e-5, rtol=1e-4)
        torch.testing.assert_close(total.rows["own"], torch.stack([x.sum(0) for x in states]), atol=1e-4, rtol=1e-4)
        assert total.items["tokens"] == [ids[0, places].tolist() for ids in rows]


def test_a_total_comes_back_in_the_form_that_the_function_gave():
    study = mf.Study(tiny.loaded("gpt2"), tiny.problems(9))
    with mf.options(batch_size=2):
        assert study.total(lambda batch: len(batch.rows)) == 9
        assert study.total(lambda batch: (len(batch.rows), batch.examples.sum())) == (9, 36)
        assert study.total(lambda batch: {"n": len(batch.owners)}) == {"n": 9}
        with pytest.raises(mf.InputError, match="sum over its vectors"):
            study.total(lambda batch: batch["resid", 0])
    with pytest.raises(mf.InputError, match="was not read"):
        study.total(lambda batch: batch["mlp", 0])


def test_totals_under_conditions_equal_those_under_patched():
    study = mf.Study(tiny.loaded("gpt2"), tiny.problems(9))
    conditions = {"none": [], "early": mf.Intervention(torch.neg, layers=0), "late": mf.zero_dims(3, layers=2)}

    def summed(batch):
        return batch["resid", 2].sum(0), batch.logits.sum(0)

    totals = study.total(summed, logits=True, under=conditions)
    for name, condition in conditions.items():
        with mf.patched(study.model, condition):
            torch.testing.assert_close(totals[name], study.total(summed, logits=True), atol=1e-4, rtol=1e-4)
    assert not torch.allclose(totals["none"][0], totals["late"][0], atol=1e-3)


@KINDS
@pytest.mark.parametrize("data", [RAGGED, tiny.problems(5)])
def test_gradients_equal_those_of_plain_hugging_face(make, data):
    study, plain, wanted = mf.Study(make("gpt2"), data), tiny.plain("gpt2")[0].eval(), []
    kept = []
    plain.transformer.h[1].mlp.register_forward_hook(lambda module, args, x: kept.append(x))
    for row, ids in enumerate(one_by_one(study)):
        logits = plain(ids).logits[0]
        if data is RAGGED:
            loss = cross_entropy(logits[:-1], ids[0, 1:], reduction="sum")
        else:
            loss = cross_entropy(logits[-1], torch.tensor(study.answer_ids[row][0]))
        wanted.append(torch.autograd.grad(loss, kept[-1])[0][0])

    def gradients(batch):
        return Tally(items={"rows": batch.by_row(batch.gradient("mlp", 1))})

    for gradient_of in ("loss", lambda logits, targets: cross_entropy(logits, targets, reduction="none")):
        found = study.total(gradients, sites="mlp", layers=1, positions="all", gradient_of=gradient_of)
        torch.testing.assert_close(found.items["rows"], wanted, atol=1e-5, rtol=1e-3)
    assert all(weight.grad is None for weight in study.model.parameters())


@KINDS
def test_patterns_are_what_the_queries_and_keys_give(make):
    study = mf.Study(make("gpt2"), RAGGED)

    def largest_error(batch):
        errors = []
        for q, k, v, pattern, z in zip(*map(batch.by_row, batch.values()), strict=True):
            scores = torch.einsum("qhd,khd->qhk", q, k) / q.shape[-1] ** 0.5
            ahead = torch.ones(len(q), len(q)).triu(1).bool()[:, None]
            wanted = scores.masked_fill(ahead, -torch.inf).softmax(-1)
            errors += [pattern[..., : len(q)] - wanted, torch.einsum("qhk,khd->qhd", wanted, v) - z]
        return Tally(maxima={"error": torch.cat([own.abs().flatten() for own in errors]).max()})

    sites = ["query", "key", "value", "pattern", "head"]
    assert study.total(largest_error, sites=sites, layers=1, positions="all").maxima["error"] < 1e-5
    first = study.total(lambda batch: batch["pattern", 1].sum(0), sites="pattern", reduce=lambda _, x, batch: x[..., 0])
    patterns = [study.model.run_with_cache(ids)[1]["blocks.1.attn.hook_pattern"] for ids in one_by_one(study)]
    torch.testing.assert_close(first.float(), sum(own[0, :, -1, 0] for own in patterns).detach())


def test_an_encoder_is_read_unmasked_in_a_part_as_in_the_whole():
    study = mf.Study(tiny.loaded("bert"), tiny.texts(6))
    whole, part = study.activations(layers=1), study.take([4, 1]).activations(layers=1)
    assert part.index["example"].tolist() == [4, 1]
    torch.testing.assert_close(part["resid", 1], whole["resid", 1][[4, 1]], atol=1e-5, rtol=1e-4)
    assert study.total(lambda batch: (~batch.ordinary).sum(), layers=0, positions="all") == 2 * len(study)


def test_a_split_shares_no_example_and_no_repeat():
    problems = tiny.problems(20)
    repeated = mf.Problems(problems.prompts * 2, problems.answers * 2)
    for study in (mf.Study(tiny.loaded("gpt2"), repeated), mf.Study(tiny.loaded("gpt2"), tiny.texts(6), max_tokens=16)):
        choosing, testing = study.split()
        assert sorted(choosing.examples + testing.examples) == sorted(study.examples)
        assert not set(choosing.examples) & set(testing.examples)
        assert not set(map(tuple, choosing.token_ids)) & set(map(tuple, testing.token_ids))
        assert study.split()[0].examples == choosing.examples
    study = mf.Study(tiny.loaded("gpt2"), problems)
    choosing, testing = study.split(by=[answer % 5 for answer in study.answers])
    assert not {answer % 5 for answer in choosing.answers} & {answer % 5 for answer in testing.answers}
    choosing, testing = study.take(range(10)).split(problems[6:14])
    assert (choosing.prompts, len(testing)) == (study.prompts[10:14], 10)
    with pytest.raises(mf.InputError, match="Every row of validation="):
        study.split(problems[:4])


def test_a_part_keeps_its_places_for_patches_and_metrics():
    model, problems = tiny.loaded("gpt2"), tiny.problems(12)
    swap = {"swap": mf.patch_from(problems[::-1], sites="resid", layers=2)}
    options = {"controls": 0, "metric": lambda logits, targets, rows: rows}
    whole = mf.sweep(model, problems, swap, **options).examples.set_index(["condition", "example"])
    testing = mf.Study(model, problems).split()[1]
    part = testing.sweep(swap, **options).examples
    assert part["metric"].tolist() == part["example"].tolist() == testing.examples * 2
    assert part["loss"].tolist() == pytest.approx(
        whole.loc[zip(part["condition"], part["example"], strict=True), "loss"].tolist(), abs=1e-5
    )
    assert testing.evaluate().loss == pytest.approx(mf.evaluate(model, problems[testing.examples]).loss, abs=1e-5)


def test_a_part_of_some_texts_is_scored_on_its_own_texts():
    model, texts = tiny.loaded("gpt2"), tiny.texts(6)
    score = mf.Study(model, texts).take([1, 4]).evaluate()
    assert score.table["example"].tolist() == [1, 4]
    assert score.loss == pytest.approx(mf.evaluate(model, [texts[1], texts[4]]).loss, abs=1e-5)


def test_a_part_knows_its_rows_in_the_whole_study():
    study = mf.Study(tiny.loaded("gpt2"), tiny.texts(6))
    assert study.take([5, 1, 3]).take([2, 0]).rows == [3, 5]


def test_a_pattern_that_cannot_fit_is_refused_before_it_is_computed(monkeypatch):
    monkeypatch.setattr("mechfourier.models.devices.free_memory", lambda _device: 100_000)
    with pytest.raises(mf.InputError, match="smaller max_tokens="):
        mf.Study(tiny.loaded("bert"), tiny.texts(12)).total(len, sites="pattern")
    assert mf.Study(tiny.loaded("bert"), tiny.texts(12), max_tokens=16).total(len, sites="pattern") > 0


def test_several_values_for_each_row_get_a_gradient_each():
    study = mf.Study(tiny.loaded("gpt2"), tiny.problems(5))

    def gradient(of):
        found = study.total(lambda batch: Tally(rows={"g": batch.gradient("resid", 0)}), layers=0, gradient_of=of)
        return found.rows["g"]

    alone = [gradient(lambda logits, _: logits[:, 3]), gradient(lambda logits, _: logits[:, 4])]
    torch.testing.assert_close(gradient(lambda logits, _: logits[:, 3:5]), torch.stack(alone, dim=1))


@pytest.mark.parametrize("also", [{"sites": ["resid", "pattern"]}, {"gradient_of": "loss"}])
def test_a_push_follows_the_real_run_beside_a_pattern_or_a_gradient(also):
    study = mf.Study(tiny.loaded("gpt2"), RAGGED)
    (real,) = study.bind(mf.remove_directions(torch.eye(tiny.WIDTH)[:8], sites="resid", positions="all"))
    options = {"under": {"push": study.draws(1).pushes(real)[0]}, "positions": "all"}
    wanted, found = (study.total(lambda batch: batch["resid", 2].sum(0), **options, **more) for more in ({}, also))
    torch.testing.assert_close(found, wanted, atol=1e-3, rtol=1e-3)

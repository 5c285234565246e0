"""Metrics against plain Hugging Face, whatever the order and the size of the batches."""

import pytest
import torch

import mechfourier as mf
from tests import tiny

PROBLEMS = tiny.problems(12)
FOILS = torch.arange(12) * 7 + 3
FLIP = mf.Intervention(torch.neg, sites="mlp", layers=1, positions="all")


def plain_logits(study, flipped=False):
    plain = tiny.plain("gpt2")[0].eval()
    if flipped:
        plain.transformer.h[1].mlp.register_forward_hook(lambda module, args, x: -x)
    with torch.no_grad():
        runs = [plain(torch.tensor([list(ids)])).logits[0] for ids in study.token_ids]
    return torch.cat([own[-1:] if study.objective == "answer" else own[:-1] for own in runs])


@pytest.mark.parametrize("batch_size", [1, 5, None])
def test_rows_are_places_in_the_users_data(batch_size):
    study = mf.Study(tiny.loaded("gpt2"), PROBLEMS)
    with mf.options(batch_size=batch_size):
        score = study.evaluate(metric=lambda logits, targets, rows: logits[range(len(rows)), FOILS[rows]])
    assert score.table["metric"].tolist() == pytest.approx(plain_logits(study)[range(12), FOILS].tolist(), abs=1e-5)


@pytest.mark.parametrize("batch_size", [1, 5, None])
@pytest.mark.parametrize(
    "metric",
    [
        lambda logits, targets: logits[range(len(logits)), FOILS[: len(logits)]],
        lambda logits, targets: logits[range(12), FOILS],
        lambda logits, targets: torch.rand(len(logits)),
    ],
)
def test_a_metric_that_depends_on_the_order_is_refused(metric, batch_size):
    with mf.options(batch_size=batch_size), pytest.raises(mf.InputError, match="take an argument `rows`"):
        mf.evaluate(tiny.loaded("gpt2"), PROBLEMS, metric=metric)


@pytest.mark.parametrize("data", [PROBLEMS, tiny.texts(3)])
def test_kl_and_agreement_are_measured_from_the_intact_model(data):
    study = mf.Study(tiny.loaded("gpt2"), data)
    intact, changed = (plain_logits(study, flipped).log_softmax(-1) for flipped in (False, True))
    wanted = {
        "kl": (0, float((intact.exp() * (intact - changed)).sum(-1).mean())),
        "agreement": (1, float((intact.argmax(-1) == changed.argmax(-1)).float().mean())),
    }
    hook = ("blocks.1.hook_mlp_out", lambda x, hook: -x)
    for metric, (same, value) in wanted.items():
        assert value != pytest.approx(same, abs=1e-4)
        table = study.sweep({"flip": FLIP, "hook": hook}, metric=metric, controls=0).table
        assert table["metric"].tolist() == pytest.approx([same, value, value], abs=1e-5)
        assert table["metric_change"].tolist() == pytest.approx([0, value - same, value - same], abs=1e-5)
        with mf.patched(study.model, FLIP):
            assert study.evaluate(metric=metric).metric == pytest.approx(value, abs=1e-5)


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        ("KL", "Choose from 'kl'"),
        (3, "must be 'kl'"),
        (lambda logits, targets, foils: foils, "may then ask for rows"),
        (lambda logits, targets: logits.sum(), "one value for each row"),
        (lambda logits, targets: logits, "one value for each row"),
    ],
)
def test_a_bad_metric_is_explained(metric, message):
    with pytest.raises(mf.InputError, match=message):
        mf.evaluate(tiny.loaded("gpt2"), PROBLEMS, metric=metric)

"""The helix's and the probes' controls, and the limits of the analyses that sweep an operand."""

import math

import numpy as np
import pytest
import torch
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics import cohen_kappa_score
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import StandardScaler

import mechfourier as mf
from mechfourier import fourier
from mechfourier.fourier.hidden.reading import Folds
from tests import tiny


@pytest.fixture(scope="module")
def circular():
    """A random model whose number embeddings hold periods 5 and 10."""
    tokenizer = tiny.decoder_tokenizer(numbers=100, spaced=10)
    plain, _ = tiny.plain("llama", tokenizer=tokenizer)
    angles = 2 * math.pi * torch.arange(100.0)[:, None] / torch.tensor([5, 10])
    mixing = torch.randn(4, 64, generator=torch.Generator().manual_seed(0))
    ids = tokenizer.convert_tokens_to_ids([str(n) for n in range(100)])
    plain.model.embed_tokens.weight.data[ids] += torch.cat([angles.cos(), angles.sin()], 1) @ mixing
    return mf.load(plain, tokenizer=tokenizer)


@pytest.mark.parametrize(("periods", "holds"), [([5, 10], True), ([7, 13], False)])
def test_only_the_planted_helix_beats_random_periods(circular, periods, holds):
    found = fourier.fit_helix(circular, template="Put:{a} and", periods=periods, values=range(100), layers=0)
    if holds:
        assert found.draws["control"].value_counts().to_dict() == {"periods": 19, "real": 1}
    assert ("is no finding" not in found.summary()) == holds == (found.verdict == "found")


def test_probes_equal_a_ridge_classifier_and_name_what_failed(circular):
    found = fourier.probe_residues(circular, template="Put:{a}", moduli=[2, 7], values=range(100), layers=1)
    states = mf.activations(circular, mf.Problems([f"Put:{n}" for n in range(100)], range(100)))["resid", 1]
    states = StandardScaler().fit_transform(states.double().numpy())
    folds = Folds.of(range(100), torch.Generator().manual_seed(0)).rows
    splits = [(np.setdiff1d(range(100), rows), rows.numpy()) for rows in folds]
    for row in found.table.itertuples():
        residues = np.arange(100) % row.modulus
        guesses = cross_val_predict(RidgeClassifier(6.4), states, residues, cv=splits)
        assert row.kappa == pytest.approx(cohen_kappa_score(residues, guesses))
    found = fourier.probe_residues(circular, template="Put:{a}", moduli=[5, 7], values=range(100))
    assert "reads unseen numbers modulo 5 (κ = 1.00" in found.summary()
    assert "Modulo 7, the number cannot be read" in found.summary()


@pytest.mark.parametrize(
    ("analysis", "options"),
    [
        (fourier.audit_tokenizer, {"up_to": 10**9}),
        (fourier.operand_spectrum, {"values": range(10**30)}),
        (fourier.fit_helix, {"periods": range(2, 10**5)}),
        (fourier.fit_helix, {"periods": [math.nan]}),
        (fourier.fit_helix, {"controls": 10**9}),
        (fourier.probe_residues, {"moduli": []}),
        (fourier.probe_residues, {"controls": 10**9}),
    ],
)
def test_what_is_past_a_limit_is_refused(analysis, options):
    with pytest.raises(mf.InputError, match=next(iter(options))):
        analysis(tiny.loaded("gpt2"), **options)


def test_a_helix_explains_nothing_of_random_embeddings_that_it_has_not_seen():
    # Seventeen features would explain about half of the 40 states that they were fitted to.
    found = fourier.fit_helix(tiny.loaded("gpt2"), values=range(40), periods=range(3, 11), layers=0, controls=0)
    assert found.table.set_index("fit")["r2"]["helix"] < 0

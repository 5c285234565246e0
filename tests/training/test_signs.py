"""The early signs, and the loss beside that of token frequencies."""

import json
import math
import shutil
import statistics
from collections import Counter
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import AutoModelForMaskedLM

import mechfourier as mf
from mechfourier.engine.samples import Samples
from mechfourier.models.backends import backend_of
from mechfourier.training import Pretraining, SchemeComparison, emergence, pretrain
from mechfourier.training.scheme_comparison import at_equal_gain
from mechfourier.training.schemes import Sequences, write_streams
from mechfourier.training.watching import SIGN_COLUMNS, against_unigram, own_losses, signs_of, unigram_losses
from tests import tiny
from tests.training.test_pretraining import CORPUS, by_full_stops, settings


def slow_signs(model, sequences):
    """One sequence, layer and dimension at a time."""
    with torch.no_grad():
        runs = [model.eval()(torch.tensor([ids]), output_hidden_states=True).hidden_states[1:] for ids in sequences]
    rows = []
    for layer, states in enumerate(zip(*runs, strict=True)):
        by_dim = torch.cat(states, dim=1)[0].T.tolist()
        sizes = [math.sqrt(statistics.fmean(value**2 for value in values)) for values in by_dim]
        kurtosis = statistics.fmean(size**4 for size in sizes) / statistics.fmean(size**2 for size in sizes) ** 2
        rows.append([layer, kurtosis, sizes.index(max(sizes)), max(sizes) / statistics.median(sizes)])
    return np.array(rows)


def brief(folders):
    return settings(folders, schemes=["SENTENCE"], steps=4, checkpoint_steps=2, learning_rate=1e-2)


@pytest.fixture(scope="module")
def trained(folders, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    return folder, pretrain(CORPUS, folder, **brief(folders))


def test_the_signs_of_an_even_layer_and_of_one_with_a_large_dimension():
    even, uneven = signs_of(torch.tensor([[4.0, 4, 4, 4], [1, 1, 9, 1]]))
    assert (even["kurtosis"], even["ratio"]) == (1, 1)
    assert uneven == pytest.approx({"layer": 1, "kurtosis": 21 / 9, "dim": 2, "ratio": 3})


def test_what_is_followed_is_that_of_each_checkpoint_on_the_held_out_texts(trained):
    folder, found = trained
    texts, curve = mf.read_texts(folder / "corpus/held-out.txt"), found.curves.set_index("step")
    assert texts == CORPUS[19::20]
    assert found.signs["step"].unique().tolist() == curve.index.tolist() == [0, 2, 4]
    for step in (2, 4):
        study = mf.Study(mf.load(folder / f"SENTENCE/checkpoint-{step}"), texts)
        model = AutoModelForMaskedLM.from_pretrained(folder / f"SENTENCE/checkpoint-{step}")
        logged = found.signs[found.signs["step"] == step][SIGN_COLUMNS]
        np.testing.assert_allclose(logged, slow_signs(model, study.token_ids), rtol=1e-4)
        assert curve["validation_loss"][step] == pytest.approx(study.evaluate().loss)
    assert found.learning["loss"].tolist() == pytest.approx([found.table["loss"][0]])
    assert "not clearly better than token frequencies" in found.summary()
    drawn = {trace.name: trace.y.tolist() for trace in found.sign_figure().data}
    assert drawn["layer 1"] == found.signs.query("layer == 1")["ratio"].tolist()
    assert drawn["model"] == curve["validation_loss"].tolist()


def test_a_run_that_was_recorded_without_signs_gets_them_from_its_checkpoints(trained, folders, tmp_path, interrupt):
    path = shutil.copytree(trained[0], tmp_path / "run") / "mechfourier.json"
    record = json.loads(path.read_text())
    record["steps"] = {name: done for name, done in record["steps"].items() if not name.startswith("watch")}
    del record["settings"]["replaced"]
    path.write_text(json.dumps(record))
    interrupt(0)
    found = pretrain(CORPUS, path.parent, **brief(folders))
    for name in ("table", "learning", "signs"):
        pd.testing.assert_frame_equal(getattr(found, name), getattr(trained[1], name))


def test_schemes_are_compared_where_they_have_learnt_as_much():
    """Damage is a tenth of the gain under either scheme, so only the last steps would show a difference."""

    def compared(gains, extra=(0, 0)):
        rows = [(scheme, step, gain) for scheme, own in gains.items() for step, gain in enumerate(own)]
        curves = pd.DataFrame(rows, columns=["scheme", "step", "gain"]).assign(gain_low=0, gain_high=2)

        def outliers(more, scheme, step):
            damage = {"together": 9, "3": 0, "7": gains[scheme][step] / 10 + more * (scheme == "B")}
            return {"rows": [{"removed": name, "damage": own, "outlier": name == "7"} for name, own in damage.items()]}

        seeds = [at_equal_gain(curves, partial(outliers, more)).assign(seed=seed) for seed, more in enumerate(extra)]
        table = pd.DataFrame({"scheme": list(gains), "outlier": True})
        return SchemeComparison(table=table, curves=curves, matched=pd.concat(seeds))

    gains = {"A": [0, 0.5, 1, 2], "B": [0, 0.1, 0.6, 1]}
    assert compared(gains).matched[["step", "removed", "damage"]][:2].to_numpy().tolist() == [
        [2, "7", 0.1],
        [3, "7", 0.1],
    ]
    assert "B by +0.00 (+0.00 to +0.00)" in compared(gains).summary()
    assert "B by +0.20 (-0.05 to +0.45)" in compared(gains, (0.1, 0.2, 0.3)).summary()
    assert "not compared" in compared(gains | {"A": [0, 0.5, 1.5, 2]}).summary()


def test_emergence_shows_a_planted_dimension_in_its_own_layer(tmp_path):
    models = {"plain": tiny.plain("bert"), "planted": tiny.planted_outlier("ForMaskedLM", dim=17, layer=1)}
    for name, parts in models.items():
        for part in parts:
            part.save_pretrained(tmp_path / name)
    texts = [text[:120] for text in tiny.texts()]  # One piece each, of unequal lengths, so that batches are padded.
    found = emergence({name: tmp_path / name for name in models}, texts, tmp_path / "out", dims=17, max_tokens=128)
    for name, (model, tokenizer) in models.items():
        signs = found.signs[found.signs["checkpoint"] == name][SIGN_COLUMNS]
        np.testing.assert_allclose(signs, slow_signs(model, tokenizer(texts)["input_ids"]), rtol=1e-4)
    assert found.signs.query("ratio > 5")[["checkpoint", "layer", "dim"]].to_numpy().tolist() == [["planted", 1, 17]]
    assert (found.overview()["kurtosis"] > 10).tolist() == [False, True]
    assert found.learning["loss"].tolist() == pytest.approx(found.table.query("removed == 'none'")["loss"].tolist())
    assert found.sign_figure().data[0].x.tolist() == ["plain", "planted"]


def test_a_model_that_knows_only_frequencies_gains_nothing():
    model, tokenizer = tiny.plain("gpt2")
    pieces = Samples(backend_of(tiny.loaded("gpt2")), tiny.texts(4)).pieces
    counts = Counter(token for piece in pieces for token in piece.ids[1:].tolist())
    shares = torch.tensor([counts[token] / counts.total() for token in range(len(tokenizer))])
    with torch.no_grad():
        model.transformer.ln_f.weight.zero_()
        model.transformer.ln_f.bias.copy_(torch.eye(tiny.WIDTH)[0])
        model.lm_head.weight[:, 0] = shares.clamp(min=1e-12).log()
    study = mf.Study(mf.load(model, tokenizer=tokenizer), tiny.texts(4))
    found, entropy = against_unigram(study, own_losses(study)), float(torch.special.entr(shares).sum())
    assert [found["loss"], found["unigram_loss"], found["gain"]] == pytest.approx([entropy, entropy, 0], abs=0.01)
    assert not found["uses_context"]
    assert against_unigram(study, own_losses(study) + 0.2)["uses_context"]


def test_unseen_tokens_share_the_weight_of_those_seen_once():
    losses = unigram_losses(torch.tensor([6.0, 1, 1, 0, 0, 0, 0]))
    assert (-losses).exp().tolist() == pytest.approx([0.6, 0.1, 0.1, 0.05, 0.05, 0.05, 0.05])


@pytest.mark.parametrize(("scheme", "tolerance"), [("CHUNK", 0.005), ("SENTENCE_FREQ", 0.06)])
def test_a_scheme_knows_the_frequencies_of_its_own_sequences(scheme, tolerance, tmp_path):
    tokenizer = tiny.encoder_tokenizer()
    write_streams(CORPUS, tokenizer, by_full_stops, tmp_path)
    sequences = Sequences(tmp_path, scheme, tokenizer, Pretraining(length=32, threshold=2e-3, replaced=0.2))
    counted = np.bincount(np.concatenate(list(sequences)), minlength=len(tokenizer))
    counted[[tokenizer.cls_token_id, tokenizer.sep_token_id]] = 0
    assert np.abs(sequences.counts() - counted).sum() / 2 < tolerance * counted.sum()


def test_held_out_texts_with_no_known_token_are_refused_before_training(folders, tmp_path):
    with pytest.raises(mf.InputError, match="no token of the vocabulary"):
        pretrain([*CORPUS[:19], "日本語"], tmp_path, **brief(folders))
    assert not (tmp_path / "SENTENCE").exists()

import re

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import mechfourier as mf
from mechfourier.models import hub, series
from mechfourier.training import FineTuning, Pretraining, emergence, finetune_and_remove, pretrain
from mechfourier.training.masked_lm import MaskedDraws
from mechfourier.training.schemes import SCHEMES, Sequences, spacy_sentences, write_streams
from tests import tiny
from tests.training.test_removal import easy_task

CORPUS = mf.sample_texts() * 5


def by_full_stops(text):
    return re.split(r"(?<=\.) ", text)


def settings(folders, **changes):
    sizes = {
        "layers": 2,
        "width": 32,
        "length": 32,
        "batch_size": 4,
        "steps": 8,
        "warmup_steps": 2,
        "checkpoint_steps": 4,
    }
    return (
        sizes
        | {"tokenizer": folders["bert"], "vocab_size": None, "threshold": 2e-3, "splitter": by_full_stops}
        | changes
    )


@pytest.mark.real
def test_the_schemes_do_what_they_claim_on_real_text(shared, tmp_path):
    tokenizer = hub.load_preprocessor("google-bert/bert-base-uncased")
    write_streams(mf.read_texts(shared / "data/wikitext2/valid.raw.txt"), tokenizer, spacy_sentences(), tmp_path)
    made = {scheme: Sequences(tmp_path, scheme, tokenizer, Pretraining()) for scheme in SCHEMES}
    sentence, chunk, noisy = (np.stack(list(sequences)) for sequences in made.values())
    assert (chunk == tokenizer.sep_token_id).sum(1).tolist() == [1] * len(chunk)
    assert 7 < (sentence == tokenizer.sep_token_id).sum(1).mean() < 13
    ordinary = ~np.isin(sentence, tokenizer.all_special_ids)
    corpus = np.fromfile(tmp_path / "plain.bin", np.uint32)  # All of it: the sequences leave out a last short one.
    share = np.bincount(corpus, minlength=len(tokenizer)) / len(corpus)
    replaced = sentence != noisy
    assert replaced[ordinary & (share[sentence] > 1e-5)].mean() == pytest.approx(0.5, abs=0.005)
    assert not replaced[~ordinary | (share[sentence] < 1e-5)].any()
    assert share[noisy[replaced]].max() < 1e-5
    assert not np.isin(noisy[replaced], tokenizer.all_special_ids).any()


def test_masking_is_berts_and_repeats_exactly():
    tokenizer, sequence = tiny.encoder_tokenizer(), np.array([0, *range(10, 110), 2])
    draws = MaskedDraws([sequence], tokenizer, 300, 0)
    shown, labels = (torch.stack([draws[i][key] for i in range(300)]) for key in ("input_ids", "labels"))
    chosen = labels != -100
    assert chosen.sum(1).tolist() == [15] * 300
    assert not chosen[:, [0, -1]].any()
    assert (shown[chosen] == tokenizer.mask_token_id).float().mean() == pytest.approx(0.8, abs=0.02)
    assert (shown[chosen] == labels[chosen]).float().mean() == pytest.approx(0.1, abs=0.02)
    assert torch.equal(draws[7]["input_ids"], shown[7])


def test_all_schemes_start_from_one_initialisation_and_are_compared(folders, tmp_path):
    found = pretrain(
        CORPUS,
        tmp_path,
        task=easy_task(),
        finetuning=FineTuning(epochs=1),
        **settings(folders, learning_rate=0, vocab_size=300),
    )
    first, *others = (load_file(tmp_path / scheme / "model.safetensors") for scheme in SCHEMES)
    for other in others:
        torch.testing.assert_close(other, first, atol=0, rtol=0)
    assert found.table["scheme"].unique().tolist() == list(SCHEMES)
    chunk = found.table.query("scheme == 'CHUNK'")
    options = {"dims": [int(name) for name in chunk["removed"] if name.isdigit()], "seeds": 0, "controls": 0}
    alone = finetune_and_remove(
        tmp_path / "CHUNK", easy_task(), tmp_path / "alone", settings=FineTuning(epochs=1), **options
    )
    wanted = alone.table.query("metric == 'accuracy'").set_index("removed")["score"]
    assert chunk["score"].tolist() == wanted[chunk["removed"]].tolist()
    assert found.table["loss"][0] == pytest.approx(np.log(300), abs=0.1)
    assert len(mf.load(tmp_path / "CHUNK").original_model.get_input_embeddings().weight) == 300


def test_a_corpus_with_no_rare_token_is_refused_before_training(folders, tmp_path):
    with pytest.raises(mf.InputError, match="would replace nothing"):
        pretrain(CORPUS, tmp_path, **settings(folders, threshold=1e-5))
    assert not (tmp_path / "SENTENCE").exists()


def test_killed_pretraining_resumes_to_the_same_result(folders, tmp_path, interrupt):
    options = settings(folders, schemes=["CHUNK", "SENTENCE_FREQ"])
    whole = pretrain(CORPUS, tmp_path / "whole", **options)
    with interrupt(6, skip=1):
        pretrain(CORPUS, tmp_path / "killed", **options)
    with pytest.raises(mf.InputError, match="corpus was"):
        pretrain(CORPUS[1:], tmp_path / "killed", **options)
    interrupt(0)
    pd.testing.assert_frame_equal(pretrain(CORPUS, tmp_path / "killed", **options).table, whole.table)


def test_emergence_follows_a_growing_outlier_one_model_at_a_time_and_resumes(tmp_path, monkeypatch):
    plain, tokenizer = tiny.plain("gpt2")
    for step in (1000, 20, 300):
        plain.transformer.ln_f.bias.data[17] = step / 25
        plain.lm_head.weight.data[:, 17] = torch.zeros(len(tokenizer)).index_fill(
            0, torch.tensor(tokenizer(" ".join(tiny.texts()))["input_ids"]).bincount().topk(30).indices, 0.08
        )
        plain.save_pretrained(tmp_path / f"run/checkpoint-{step}")
        tokenizer.save_pretrained(tmp_path / f"run/checkpoint-{step}")
    found = emergence(tmp_path / "run", tiny.texts(), tmp_path / "out")
    assert found.dims == [17]
    assert found.found["outliers"].tolist() == [[], [17], [17]]
    rows = found.table.query("removed == '17'")
    assert rows["step"].tolist() == [20, 300, 1000]
    assert rows["damage"].iloc[0] < 0.1 < rows["damage"].iloc[1]
    monkeypatch.setattr(series, "load", None)  # Everything is finished, so nothing may be loaded again.
    pd.testing.assert_frame_equal(emergence(tmp_path / "run", tiny.texts(), tmp_path / "out").table, found.table)


def test_emergence_passes_revisions_on_and_scores_a_task(folders, tmp_path, monkeypatch):
    asked, load = [], series.load
    monkeypatch.setattr(
        series, "load", lambda name, **options: (asked.append(options["revision"]), load(name, **options))[1]
    )
    options = {"revisions": ["step8", "step_2k"], "dims": [3], "task": easy_task(), "finetuning": FineTuning(epochs=1)}
    found = emergence(str(folders["bert"]), tiny.texts(), tmp_path, **options)
    assert set(asked) == {"step8", "step_2k"}
    assert found.table["step"].unique().tolist() == [8, 2000]
    accuracy = found.scores.query("metric == 'accuracy'")
    assert found.table["score"].tolist() == accuracy["score"].tolist()
    assert set(found.scores["metric"]) == {"accuracy", "f1"}
    assert found.figure().data
    assert [note.partition(":")[0] for note in found.notes if "little to lose" in note] == options["revisions"]


@pytest.mark.parametrize(
    ("change", "message"),
    [({"heads": 5}, "heads=5"), ({"heads": 0}, "heads"), ({"dropout": 1.0}, "dropout=1"), ({"beta2": -0.1}, "beta2")],
)
def test_settings_that_cannot_train_are_refused(change, message, folders, tmp_path):
    with pytest.raises(mf.InputError, match=message):
        pretrain(CORPUS, tmp_path, **settings(folders, **change))

"""Chats and token ids as data, against plain Hugging Face."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

import mechfourier as mf
from tests import scripted, tiny


def chat(*contents, system=None):
    turns = [{"role": ("user", "assistant")[at % 2], "content": content} for at, content in enumerate(contents)]
    return turns if system is None else [{"role": "system", "content": system}, *turns]


CHATS = [chat("assistant", "assistant", "And 2?", "a"), chat("Who?", "It is Ann", system="Be brief.")]


def assistants_loss(plain, tokenizer, turns):
    """The sum and the count, over a text that is put together turn by turn."""
    ids, labels = tokenizer.encode("<s>"), [-100]
    for turn in turns:
        for text, is_said in ((f"<turn>{turn['role']}\n", False), (f"{turn['content']}<end>", True), ("\n", False)):
            own = tokenizer.encode(text)
            ids, labels = ids + own, labels + (own if is_said and turn["role"] == "assistant" else [-100] * len(own))
    count = sum(label >= 0 for label in labels)
    return plain(torch.tensor([ids]), labels=torch.tensor([labels])).loss.item() * count, count


def test_chats_in_any_form_are_scored_on_the_assistants_tokens(tmp_path):
    plain, model = scripted.pair(prepend_bos=True)
    losses, counts = np.array([assistants_loss(plain, model.tokenizer, turns) for turns in CHATS]).T
    rows, path = [{"messages": turns} for turns in CHATS], tmp_path / "chats.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)))
    pd.DataFrame(rows).to_parquet(tmp_path / "chats.parquet")
    for data in (CHATS, rows, pd.DataFrame(rows), path, path.with_suffix(".parquet"), mf.data.Chats(CHATS)):
        table = mf.evaluate(model, data).table
        assert table["scored"].tolist() == counts.tolist()
        assert table["loss"].tolist() == pytest.approx(losses / counts, rel=1e-4)
    assert mf.evaluate(model, CHATS[0]).table["scored"].tolist() == [counts[0]]


def test_a_long_chat_is_cut_only_between_exchanges_and_keeps_its_system_message():
    plain, model = scripted.pair()
    exchanges = [("What is 1 + 1?", "It is 2."), ("Why?" * 10, "So."), ("And?", "No more.")]
    long = chat(*sum(exchanges, ()), system="Hi")
    losses, counts = np.array([assistants_loss(plain, model.tokenizer, chat(*own, system="Hi")) for own in exchanges]).T
    assert mf.evaluate(model, [long], max_tokens=16).loss == pytest.approx(losses.sum() / counts.sum(), rel=1e-4)
    assert mf.evaluate(model, [long]).table["scored"].tolist() == [counts.sum()]
    with pytest.raises(mf.InputError, match="never cut from its question"):
        mf.evaluate(model, [chat("Why?" * 50, "So.")])
    with pytest.raises(mf.InputError, match="no chat has an assistant's turn"):
        mf.evaluate(model, [chat("Why?")])


def test_a_templates_options_are_given_for_all_chats_or_for_one():
    model, question = scripted.pair()[1], chat("Why?")
    for data in (mf.data.Chats([question], mood="!"), [{"messages": question, "chat_template_kwargs": {"mood": "!"}}]):
        assert mf.activations(model, data, layers=0).index["token"].tolist() == ["!"]
    with pytest.raises(mf.InputError, match="no chat template"):
        mf.evaluate(tiny.loaded("gpt2"), CHATS)


@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_token_ids_in_any_form_score_as_their_texts_do(family):
    model, texts = tiny.loaded(family), [text[: 30 + 9 * row] for row, text in enumerate(tiny.texts(3))]
    wanted, rows = mf.evaluate(model, texts).table, model.tokenizer(texts)["input_ids"]
    padded = model.tokenizer(texts, padding=True, return_tensors="pt")
    for data in (rows, padded, padded["input_ids"], padded["input_ids"].numpy(), pd.DataFrame({"input_ids": rows})):
        pd.testing.assert_frame_equal(mf.evaluate(model, data).table, wanted, atol=1e-5)


def test_token_ids_need_no_tokenizer():
    model, tokens = tiny.toy(), torch.tensor([[1, 2, 3], [0, 4, 0]])
    wanted = torch.nn.functional.cross_entropy(model(tokens)[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())
    assert mf.evaluate(model, tokens).loss == pytest.approx(wanted.item(), rel=1e-5)


def test_a_window_beyond_the_context_is_recorded_as_it_was_used():
    assert mf.evaluate(tiny.loaded("gpt2"), tiny.texts(1), max_tokens=5000).provenance["max_tokens"] == 130


def test_the_last_token_of_a_split_text_is_that_of_the_whole_text():
    index = mf.activations(tiny.loaded("gpt2"), ["of " * 30 + "Total", "of 3"], layers=0, max_tokens=8).index
    assert index[["example", "token"]].to_numpy().tolist() == [[0, " Total"], [1, " 3"]]


def test_skipping_every_token_is_refused():
    plain, tokenizer = tiny.planted_super_weight()
    with pytest.raises(mf.InputError, match="leaves no rows"):
        mf.activations(mf.load(plain, tokenizer=tokenizer), tiny.texts(2), positions=0, skip_massive=True)

import math
import re

import pandas as pd
import pytest
import torch
from torch.nn.functional import cross_entropy

import mechfourier as mf
from mechfourier.engine.samples import Samples
from mechfourier.models.backends import backend_of
from tests import tiny


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_problems_are_scored_as_plain_hugging_face_scores_each_alone(family):
    (plain, model), problems = tiny.pair(family), tiny.problems()
    logits = torch.stack([plain(problems[row].encode(model).tokens).logits[0, -1] for row in range(len(problems))])
    answers = problems.encode(model).answer_ids
    score = mf.evaluate(model, problems, metric=lambda logits, ids: logits.softmax(-1)[range(len(ids)), ids])
    assert score.table["loss"].tolist() == pytest.approx(
        cross_entropy(logits, answers, reduction="none").tolist(), abs=1e-4
    )
    assert score.table["output"].tolist() == [model.tokenizer.decode([token]) for token in logits.argmax(-1)]
    assert score.table["metric"].tolist() == pytest.approx([math.exp(-loss) for loss in score.table["loss"]], rel=1e-4)


def test_a_model_that_is_right_scores_so_with_an_interval():
    model, problems = tiny.planted_periods([2, 5, 8, 40])
    wrong = mf.Problems(problems.prompts, [0] * 10 + problems.answers[10:])
    score = mf.evaluate(model, wrong)
    assert score.predictions == problems.answers
    assert score.accuracy == 31 / 40
    assert score.accuracy_interval == pytest.approx((0.625, 0.877), abs=1e-3)  # Wilson's, from a table.


def test_long_answers_are_decoded_greedily_with_the_edit_at_every_generated_position():
    plain, tokenizer = tiny.plain("llama")
    others = [i for token, i in tokenizer.get_vocab().items() if not re.fullmatch(r"[1-9]\d?|\.", token)]
    plain.lm_head.weight.data[others] = 0
    model, prompts = mf.load(plain, tokenizer=tokenizer), tiny.problems(12).prompts

    def by_hand(prompt):
        ids = tokenizer.encode(prompt)
        start = len(ids) - 1
        scale = lambda _module, _args, x: torch.cat([x[:, :start], -3 * x[:, start:]], dim=1)  # noqa: E731
        with plain.model.layers[0].mlp.register_forward_hook(scale):
            while len(ids) - start <= 12 and re.fullmatch(r"(\d+(\.\d*)?)?", tokenizer.decode(ids[start + 1 :])):
                ids.append(int(plain(torch.tensor([ids])).logits[0, -1].argmax()))
        return tokenizer.decode(ids[start + 1 :])

    wanted = list(map(by_hand, prompts))
    with mf.patched(model, mf.Intervention(lambda x: -3 * x, sites="mlp", layers=0)):
        assert mf.evaluate(model, mf.Problems(prompts, [987] * 12)).table["output"].tolist() == wanted
    assert max(map(len, wanted)) > 3


def test_a_number_must_end_to_be_right():
    model, _ = tiny.planted_periods([2, 5, 8, 40])  # It repeats its last number for ever.
    assert mf.evaluate(model, mf.Problems(["Put:12"], [1212])).accuracy == 0
    assert mf.evaluate(model, mf.Problems(["Put:12"], [12])).accuracy == 1
    assert mf.evaluate(model, mf.Problems(["Put:12"], [12]), decode=True).accuracy == 0


def test_answers_in_the_other_spelling_are_pointed_out():
    model, problems = tiny.planted_periods([2, 5, 8, 40])
    spaced = [f" {n}" for n in range(10)]
    with pytest.warns(mf.MechFourierWarning, match="other spelling"):
        assert mf.evaluate(model, problems[:10], numbers=spaced).accuracy == 0
    with (
        mf.patched(model, mf.remove_periods(2, numbers=spaced)),
        pytest.warns(mf.MechFourierWarning, match="other spelling"),
    ):
        mf.evaluate(model, problems[:10])  # The score follows the active filter's spelling.


@pytest.mark.parametrize("family", ["gpt2", "bert", "roberta", "esm"])
def test_text_loss_equals_plain_hugging_face_at_any_batch_size(family):
    (plain, model), texts = tiny.pair(family), tiny.texts(6)
    samples, total, count = Samples(backend_of(model), texts), 0, 0
    for row in range(len(samples)):
        batch = samples.batch([row])
        masked = batch.inputs.main != batch.tokens
        labels = batch.tokens if family == "gpt2" else batch.tokens.masked_fill(~masked, -100)
        scored = batch.tokens.numel() - 1 if family == "gpt2" else int(masked.sum())
        assert family == "gpt2" or (scored == round(0.15 * (batch.tokens.numel() - 2)) and not masked[0, [0, -1]].any())
        total, count = total + plain(batch.inputs.main, labels=labels).loss.item() * scored, count + scored
    for size in (1, 4):
        with mf.options(batch_size=size):
            assert mf.evaluate(model, texts).loss == pytest.approx(total / count, abs=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_a_long_text_is_split_and_none_of_it_is_lost(family):
    model, text = tiny.loaded(family), " ".join(mf.sample_texts()[:6])
    ids = model.tokenizer.encode(text, add_special_tokens=False)
    samples = Samples(backend_of(model), [text])
    batches = [samples.batch([row]) for row in range(len(samples))]
    assert len(batches) > 2
    if family == "gpt2":
        assert torch.cat([batch.targets for batch in batches]).tolist() == ids[1:]
    else:
        assert torch.cat([batch.tokens[0, 1:-1] for batch in batches]).tolist() == ids
    assert len(mf.evaluate(model, [text, ""]).table) == 2


def test_a_classifier_is_scored_by_label_names_and_pairs_keep_their_segments():
    plain, tokenizer = tiny.plain("bert", "ForSequenceClassification", id2label={0: "yes", 1: "no"})
    first, second = [text[:40] for text in tiny.texts(6)], [text[40:70] for text in tiny.texts(6)]
    labels = torch.tensor([0, 1, 1, 0, 1, 0])
    wanted = plain(**tokenizer(first, second, padding=True, return_tensors="pt"), labels=labels).loss.item()
    model = mf.load(plain, tokenizer=tokenizer)
    by_name = mf.data.Labelled(first, [["Yes", "no"][n] for n in labels], second)
    reordered = mf.data.Labelled(first, (1 - labels).tolist(), second, classes=["no", "yes"])
    assert [mf.evaluate(model, data).loss for data in (by_name, reordered)] == pytest.approx([wanted] * 2, abs=1e-5)
    with pytest.raises(mf.InputError, match="'maybe' is not one of"):
        mf.evaluate(model, mf.data.Labelled(["a"], ["maybe"]))
    with pytest.raises(mf.InputError, match="cannot be split"):
        mf.evaluate(model, mf.data.Labelled(["a " * 200], ["no"]))


def test_without_labels_the_loss_is_divergence_from_the_intact_model():
    plain, tokenizer = tiny.plain("distilbert", "ForSequenceClassification", num_labels=3)
    model, texts = mf.load(plain, tokenizer=tokenizer), tiny.texts(4)
    assert mf.evaluate(model, texts).loss == pytest.approx(0, abs=1e-6)
    intact = model(texts).log_softmax(-1)
    with mf.patched(model, mf.zero_dims(range(20))):
        wanted = (intact.exp() * (intact - model(texts).log_softmax(-1))).sum(-1).mean().item()
        assert mf.evaluate(model, texts).loss == pytest.approx(wanted, rel=1e-3)
    assert wanted > 1e-4


@pytest.mark.parametrize(
    ("family", "data", "message"),
    [
        ("bert", lambda: tiny.problems(), "needs a causal head"),
        ("gpt2", lambda: "one string", "list of texts"),
        ("gpt2", lambda: [], "empty"),
        ("gpt2", lambda: ["", " "], "too little text"),
        ("gpt2", lambda: ["a", 3], "item 1"),
        ("gpt2", lambda: mf.addition(operands=range(9)), "Pass a split"),
        ("gpt2", lambda: mf.Problems(["Total", "of " * 200], [1, 2]), "row 1"),
    ],
)
def test_bad_data_is_explained(family, data, message):
    with pytest.raises(mf.InputError, match=message):
        mf.evaluate(tiny.loaded(family), data())


def test_a_sample_of_long_texts_comes_from_many_of_them():
    samples = Samples(backend_of(tiny.loaded("gpt2")), [" ".join(tiny.texts() * 3)] * 8, sample=8, max_tokens=16)
    assert len(set(samples.origin)) > 3


def test_labels_are_never_matched_to_the_wrong_classes():
    plain, tokenizer = tiny.plain("bert", "ForSequenceClassification", id2label={0: "1", 1: "2", 2: "3"})
    model, frame = mf.load(plain, tokenizer=tokenizer), pd.DataFrame({"text": tiny.texts(6), "label": list("123123")})
    wanted, shuffled = (
        mf.evaluate(model, mf.data.Labelled(tiny.texts(6), list("123123"))).loss,
        frame.sample(frac=1, random_state=0),
    )
    assert mf.evaluate(model, mf.data.Labelled(shuffled["text"], shuffled["label"])).loss == pytest.approx(wanted)
    with pytest.raises(mf.InputError, match="both a name and a place"):
        mf.evaluate(model, mf.data.Labelled(["a"], [1]))
    with pytest.raises(mf.InputError, match="are not the model's 3 classes"):
        mf.evaluate(model, mf.data.Labelled(["a"], [1], classes=["cat", "dog"]))


@pytest.mark.parametrize("pad", [None, 5])
def test_a_decoder_classifier_scores_the_same_at_any_batch_size(pad):
    plain, tokenizer = tiny.plain("gpt2", "ForSequenceClassification", pad_token_id=pad)
    data = mf.data.Labelled([f"{text}." for text in tiny.texts(4)], [0, 1, 1, 0])
    alone = [plain(torch.tensor([tokenizer.encode(text)])).logits[0] for text in data.texts]
    wanted = cross_entropy(torch.stack(alone), torch.tensor(data.labels)).item()
    assert mf.evaluate(mf.load(plain, tokenizer=tokenizer), data).loss == pytest.approx(wanted, abs=1e-5)


def test_a_prompt_that_ends_in_mid_number_goes_on_without_a_space():
    plain, tokenizer = tiny.plain("llama", tokenizer=tiny.decoder_tokenizer(numbers=10, spaced=0))
    model = mf.load(plain, tokenizer=tokenizer)
    score = mf.evaluate(model, mf.Problems(["37 + 12 = 4", "37 + 12 ="], [9, 49]))
    assert score.table["prompt"].tolist() == ["37 + 12 = 4", "37 + 12 = "]
    assert "1 prompts end in a digit" in score.notes[0]
    assert "prompts end with it" in score.notes[1]


def test_one_digit_is_scored_after_the_digits_above_it():
    plain, tokenizer = tiny.plain("llama", tokenizer=tiny.decoder_tokenizer(numbers=10, spaced=0))
    model, problems = mf.load(plain, tokenizer=tokenizer), mf.Problems(["a =", "bb =", "c ="], [127, 45, 3])
    with pytest.warns(mf.MechFourierWarning, match="1 answers are too short"):
        tens = problems.at_digit(1)
    score = mf.evaluate(model, tens)
    assert (tens.answers, score.table["answer"].tolist()) == ([127, 45], [2, 4])
    for text, digit, loss in zip(["a = 1", "bb = "], "24", score.table["loss"], strict=True):
        logits = plain(torch.tensor([tokenizer.encode(text)])).logits[0, -1]
        assert loss == pytest.approx(-logits.log_softmax(-1)[tokenizer.convert_tokens_to_ids(digit)].item(), abs=1e-4)
    with pytest.raises(mf.InputError, match="not a token of its own"):
        mf.evaluate(tiny.loaded("gpt2"), mf.Problems(["a:"], [25]).at_digit(0))


def test_no_hits_still_leave_room_for_some():
    model = tiny.loaded("gpt2")
    never = ("unembed.hook_out", lambda x, hook: x.index_fill(-1, torch.tensor([0]), 99))
    with mf.patched(model, never):
        score = mf.evaluate(model, ["the ferry leaves at 9"] * 3)
    tokens = int(score.table["scored"].sum())
    assert score.accuracy_interval == pytest.approx((0, 1.96**2 / (tokens + 1.96**2)), abs=1e-3)


def test_a_token_beyond_the_embeddings_is_padding_that_works_or_text_that_is_explained():
    plain, tokenizer = tiny.plain("gpt2")
    wanted = (
        mf.evaluate(tiny.loaded("gpt2"), tiny.texts(3)).loss,
        mf.evaluate(tiny.loaded("gpt2"), tiny.problems(4)).loss,
    )
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    model = mf.load(plain, tokenizer=tokenizer)
    assert (mf.evaluate(model, tiny.texts(3)).loss, mf.evaluate(model, tiny.problems(4)).loss) == pytest.approx(wanted)
    for data in (["the <pad> ferry"], mf.Problems(["<pad>:"], [1])):
        with pytest.raises(mf.InputError, match="resize_token_embeddings"):
            mf.evaluate(model, data)


def test_the_top_token_is_found_in_a_vocabulary_of_any_size():
    from mechfourier.engine.logits import top_tokens

    for size in (5, 1024, 1300, 50257):
        logits = torch.randn(40, size, generator=torch.Generator().manual_seed(size)).round(decimals=1)
        logits[0, -1] = logits[1, 0] = 9
        assert torch.equal(top_tokens(logits), logits.argmax(-1))


@pytest.mark.parametrize(("family", "message"), [("gpt2", "has no effect"), ("bert", "only the closing token")])
def test_an_intervention_on_the_last_token_of_texts_is_refused(family, message):
    model = tiny.loaded(family)
    with mf.patched(model, mf.Intervention(torch.neg)), pytest.raises(mf.InputError, match=message):
        mf.evaluate(model, tiny.texts(2))
    with mf.patched(model, mf.Intervention(torch.neg, positions="all")):
        assert mf.evaluate(model, tiny.texts(2)).notes == []


@pytest.mark.parametrize("family", ["gemma2", "bert"])
def test_logits_that_are_taken_in_chunks_give_the_same_scores(family, monkeypatch):
    model, cut = tiny.loaded(family), mf.zero_dims(range(9))
    data = [tiny.texts(3)] + [mf.Problems(tiny.problems(6).prompts, [3, 987] * 3)] * (family != "bert")
    sizes = []

    def seen(logits, _targets, rows, intact):
        sizes.append(len(logits))
        return (logits - intact).square().mean(-1) + rows

    def everything():
        for own in data:
            with mf.patched(model, cut):
                score = mf.evaluate(model, own, metric=seen)
            swept = mf.sweep(model, own, {"cut": cut}, metric="kl", controls=1).table
            gradient = mf.Study(model, own).total(
                lambda b: b.gradient("resid", 0).norm(), layers=0, gradient_of="loss", positions="all"
            )
            numbers = [*score.table["loss"], *score.table["metric"], *swept["metric"], *swept["loss"], float(gradient)]
            yield score.predictions, pytest.approx(numbers, rel=1e-3, abs=1e-6)

    wanted, most = list(everything()), max(sizes)
    sizes.clear()
    monkeypatch.setattr("mechfourier.engine.logits._MOST_AT_ONCE", 7 * len(model.tokenizer))
    monkeypatch.setattr("mechfourier.engine.logits._ENOUGH_ROWS", 1)
    monkeypatch.setattr("mechfourier.models.forward._MOST_LOGITS", 1)
    monkeypatch.setattr("mechfourier.engine.batch._FEWEST_LAZY_ROWS", 1)
    assert [(predictions, numbers.expected) for predictions, numbers in everything()] == wanted
    assert max(sizes) <= 10 < most

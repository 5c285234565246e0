"""The answer that is scored is the one that the model writes."""

import math
import re

import pytest
import torch

import mechfourier as mf
from tests import scripted, tiny
from tests.scripted import writing

pytestmark = pytest.mark.filterwarnings("ignore:.*cannot do this task")


def answer_loss(plain, tokenizer, text, length):
    """Of the last so many tokens of a text that is tokenized whole."""
    ids = torch.tensor(tokenizer.encode(text))
    logs = plain(ids[None]).logits[0, :-1].log_softmax(-1)
    return -logs[range(len(logs)), ids[1:]][-length:].sum().item()


@pytest.mark.parametrize(("answers", "right"), [([-7], 1), ([7], 0), ([7, -7], 0.5)])
def test_a_sign_that_shares_its_token_with_the_space_is_written_whatever_the_answer(answers, right):
    model = writing(["=", " -", "7"], [" ", "7"])
    score = mf.evaluate(model, mf.Problems(["x ="] * len(answers), answers))
    assert (score.predictions, score.accuracy) == ([-7] * len(answers), right)


def test_a_final_space_does_not_give_the_sign_away():
    score = mf.evaluate(writing(["=", " -", "7"], [" ", "7"]), mf.Problems(["x = ", "y = "], [7, -7]))
    assert score.predictions == [-7, -7]


def test_nor_does_a_colon_that_merges_with_it():
    score = mf.evaluate(writing(["x", ":-", "7"], [":", " ", "7"]), mf.Problems(["x:", "x:"], [" 7", "-7"]))
    assert score.table["output"].str[:2].tolist() == [":-"] * 2
    assert score.table["correct"].tolist() == [False, True]


def test_a_model_that_writes_no_number_is_not_led_to_one():
    assert mf.evaluate(writing(["=", " Ann"], [" ", "7"]), mf.Problems(["x ="], [7])).predictions == [None]


def test_the_loss_is_that_of_the_prompt_and_its_answer_tokenized_together():
    plain, model = scripted.pair()
    cases = [("a =", 12, "a = 12", 3), ("a =", -7, "a = -7", 2), ("a =\n", 3, "a =\n3", 1), ("a = 4", 9, "a = 49", 1)]
    words = [("gave to", " New York", 2), ("gave to ", "Ann", 1), ("a:", "-)", 2), ("to An", "n", 1), ("a", " é", 3)]
    for rows in (cases, [(prompt, answer, prompt + answer, count) for prompt, answer, count in words]):
        table = mf.evaluate(model, mf.Problems([row[0] for row in rows], [row[1] for row in rows])).table
        wanted = [answer_loss(plain, model.tokenizer, *row[2:]) for row in rows]
        assert table["loss"].tolist() == pytest.approx(wanted, rel=1e-4)


def test_outputs_are_those_of_plain_greedy_decoding():
    plain, model = scripted.pair()
    prompts = [f"{a} and {b} give" for a in range(3, 40, 7) for b in (2, 15, 118)]
    table = mf.evaluate(model, mf.Problems(prompts, [5, -12, 300] * 6)).table
    for prompt, output in zip(prompts, table["output"], strict=True):
        ids = torch.tensor([model.tokenizer.encode(prompt)])
        written = plain.generate(ids, max_new_tokens=12, do_sample=False, pad_token_id=0)[0, ids.shape[1] :]
        assert model.tokenizer.decode(written).startswith(output)
    assert table["output"].str.len().max() > 2


@pytest.mark.parametrize(
    ("written", "answer", "given"),
    [
        ("7,304", 7304, 7304),
        ("7,304", 7, 7304),
        ("3.5", 3, 3.5),
        ("3.0", 3, 3),
        ("3.", 3, 3),
        ("3,4;", 3, 3),
        ("3/4", 3, None),
        ("1234567", 1, 1234567),
        ("77", 7, None),  # It never ends.
    ],
)
def test_a_number_is_read_whole(written, answer, given):
    score = mf.evaluate(writing(["=", " ", *written]), mf.Problems(["x ="], [answer]))
    assert (score.predictions, score.accuracy) == ([given], given == answer)


def test_one_long_answer_has_them_all_decoded_and_the_summary_says_when_none_is():
    model = writing([":", "12", "30"], own=tiny.decoder_tokenizer())
    alone, beside = (mf.evaluate(model, mf.Problems(["a:"] * len(own), own)) for own in ([12], [12, 1230]))
    assert (alone.predictions, beside.predictions) == ([12], [1230, 1230])
    assert "Only the top token is scored" in alone.summary()
    assert re.fullmatch(
        r"The model gets 50.0% of 2 problems right \(95% interval: .*\)\. The loss .*", beside.summary()
    )
    assert "top token" not in beside.summary()


def test_a_number_in_the_other_spelling_is_that_number():
    with pytest.warns(mf.MechFourierWarning, match="other spelling"):
        assert mf.evaluate(writing([":", " 12"], own=tiny.decoder_tokenizer()), mf.Problems(["a:"], [12])).accuracy == 1


@pytest.mark.parametrize("margin", [25, 50])
def test_a_tiny_loss_is_not_rounded_to_zero(margin):
    model = writing([":", "12"], own=tiny.decoder_tokenizer(), margin=margin)
    wanted = pytest.approx(math.log1p((len(model.tokenizer) - 1) * math.exp(-margin)), rel=1e-3, abs=0)
    assert mf.evaluate(model, mf.Problems(["a:"], [12])).loss == wanted
    assert mf.evaluate(model, [":12"]).loss == wanted


def test_a_text_that_starts_with_the_bos_token_gets_no_second_one():
    model = scripted.pair(prepend_bos=True)[1]
    for data in (["<s>a =", "a ="], mf.Problems(["<s>a =", "a ="], [1, 1], spans={"a": ["a", "a"]})):
        index = mf.activations(model, data, layers=0, positions="all").index
        assert index["token"].tolist() == ["<s>", "a", " ", "="] * 2
    assert mf.activations(model, data, layers=0, positions="a").index["position"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("written", "given"),
    [
        ([" New", " York", "."], " New York"),
        ([" New", " York", "e", "r"], " New Yorker"),
        ([" New", " John", "s", "!"], " New Johns"),
        ([" Ann", "a", " Bob"], " Anna"),
    ],
)
def test_an_answer_may_be_any_text(written, given):
    score = mf.evaluate(writing([" to", *written]), mf.Problems(["Go to"], [" New York"]))
    assert (score.predictions, score.accuracy) == ([given], given == " New York")
    assert score.table[["answer", "prediction"]].to_numpy().tolist() == [[" New York", given]]


def test_words_of_one_token_are_scored_swept_and_saved(tmp_path):
    model, words = writing([" to", " Ann"]), mf.Problems(["Give to", "Hand to"], [" Ann", " Bob"])
    score = mf.evaluate(model, words, metric=lambda logits, targets: logits[range(len(targets)), targets])
    assert (score.predictions, score.table["metric"].round().tolist()) == ([" Ann", " Ann"], [10, 0])
    assert mf.load_result(score.save(tmp_path / "score.safetensors")).predictions == score.predictions
    erased = mf.Intervention(torch.zeros_like, sites="resid")
    assert mf.sweep(model, words, {"erased": erased}, controls=1).table["accuracy"].tolist() == [0.5, 0]
    with pytest.raises(mf.InputError, match="whole numbers, but these are such as ' Ann'"):
        mf.fourier_lens(model, words)


def test_token_ids_may_have_answers_of_several():
    model = writing(["a", "b", "c", "d"])
    a, b, c, d = model.tokenizer.encode("abcd")
    score = mf.evaluate(model, mf.Problems.from_tokens([[a], [a], [d, b]], [[b, c, d], [b, d], [c]]))
    assert (score.predictions, score.table["correct"].tolist()) == ([[b, c, d], [b, c], [c]], [True, False, True])


def test_a_metric_sees_the_answers_own_first_token_and_not_the_space_before_it():
    model = writing(["=", " ", "4", "2"])
    score = mf.evaluate(model, mf.Problems(["x ="], [42]), metric=lambda logits, targets: logits.argmax(-1) == targets)
    assert (score.metric, score.accuracy) == (1, 1)


def test_a_chat_templates_options_reach_it():
    problems = mf.Problems(["Add."], [2]).as_chat(reply="So", mood="Hm. ")
    assert problems.encode(scripted.pair()[1]).prompts == ["<s><turn>user\nAdd.<end>\n<turn>assistant\nHm. So "]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: mf.Problems(["a", "b"], [1, "one"]), "all as text"),
        (lambda: mf.Problems(["a"], [""]), "Problem 0"),
        (lambda: mf.Problems(["a"], " Ann"), "even for one"),
        (lambda: mf.Problems(["a"], [" Ann"]).at_digit(0), "these are text"),
        (lambda: mf.Problems(["a a"], [1], spans={"who": ["a"]}), "exactly once"),
        (lambda: mf.Problems(["a a"], [1], spans={"who": [(2, 9)]}), "inside it"),
        (lambda: mf.Problems(["a a"], [1], spans={"who": []}), "one for each"),
        (lambda: mf.Problems(["a"], [1], spans={"last": ["a"]}), "cannot be called"),
    ],
)
def test_bad_problems_are_explained(make, message):
    with pytest.raises(mf.InputError, match=message):
        make()


@pytest.mark.real
def test_smollm2_writes_its_negative_number():
    model = mf.load("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu")
    prompt = "Low: -4, again: -4\nLow: -7, again:"
    assert mf.evaluate(model, mf.Problems([prompt] * 2, [-7, 7])).predictions == [-7, -7]
    assert mf.evaluate(model, mf.Problems([prompt], [7])).predictions == [-7]

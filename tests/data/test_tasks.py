import re

import numpy as np
import pandas as pd
import pytest
import torch

import mechfourier as mf
from tests import tiny


def operands(problems):
    return [tuple(map(int, re.findall(r"\d+", prompt)[:2])) for prompt in problems.prompts]


@pytest.mark.parametrize(
    ("make", "answer", "pairs"),
    [
        (mf.addition, lambda a, b: a + b, 34_191),
        (lambda: mf.addition(operands=range(50), templates="{a},{b}+"), lambda a, b: a + b, 1275),
        (lambda: mf.subtraction(operands=range(50)), lambda a, b: a - b, 1275),
        (mf.multiplication, lambda a, b: a * b, sum(a * b <= 10_000 for a in range(261) for b in range(a + 1))),
        (lambda: mf.modular_addition(13), lambda a, b: (a + b) % 13, 91),
        (lambda: mf.make_task(max, "{a} or {b}?", operands=range(9), second_operands=range(5, 15)), max, 84),
    ],
)
def test_answers_are_right_and_no_pair_is_in_two_splits_in_either_order(make, answer, pairs):
    task = make()
    splits = [task.train, task.validation, task.test]
    assert [len(split) for split in splits] == [pairs - 2 * (pairs // 10), pairs // 10, pairs // 10]
    assert len({frozenset(pair) for split in splits for pair in operands(split)}) == pairs
    assert {frozenset(fact[:2]) for fact in task.train_facts} == set(map(frozenset, operands(task.train)))
    for split in splits:
        assert split.answers == [answer(*pair) for pair in operands(split)]


def test_the_split_that_the_bundled_model_was_trained_on_never_changes():
    from mechfourier.training.arithmetic import fingerprint

    task, saved = mf.addition(), mf.training.learning_curves("gpt2-addition").provenance["settings"]["gpt2-addition"]
    assert fingerprint(task) == saved["problems"]
    assert mf.addition(seed=1).test.prompts != task.test.prompts


def test_few_shot_examples_come_from_training_and_use_the_models_spelling():
    task = mf.addition(operands=range(9), templates="{a},{b}:")
    shots = task.few_shot(2)
    assert set(shots.test.examples) < set(task.train)
    assert not set(shots.test.examples) & set(shots.train)
    (first, x), (second, y) = shots.test.examples
    for sizes, space, end in (((41, 20), "", ""), ((20, 41), " ", ""), ((41, 0), " ", " ")):
        plain, tokenizer = tiny.plain("gpt2", tokenizer=tiny.decoder_tokenizer(*sizes))
        batch = shots.test[:1].encode(mf.load(plain, tokenizer=tokenizer))
        assert batch.prompts == [f"{first}{space}{x}\n{second}{space}{y}\n{task.test.prompts[0]}{end}"]
        assert tokenizer.decode([*batch.tokens[0], batch.answer_ids[0]]).endswith(f":{space}{task.test.answers[0]}")


def test_chat_templates_put_the_answer_in_the_models_turn():
    plain, tokenizer = tiny.plain("gpt2")
    problems = mf.Problems(["Add 1. Answer:"], [2], examples=[("Add 3. Answer:", 4)]).as_chat()
    with pytest.raises(mf.InputError, match="no chat template"):
        problems.encode(tiny.loaded("gpt2"))
    tokenizer.chat_template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"
    model = mf.load(plain, tokenizer=tokenizer, prepend_bos=True)
    wanted = "[user]Add 3.[assistant]Answer:4[user]Add 1.[assistant]Answer:"
    assert tokenizer.decode(problems.encode(model).tokens[0]) == wanted


def test_problems_behave_as_a_sequence():
    problems = mf.Problems(["a", "b", "c"], [1, 2.0, 3])
    assert list(problems[1:]) == list(problems[[1, -1]]) == list(problems[[False, True, True]]) == [("b", 2), ("c", 3)]
    assert (problems[0].prompts, len(problems[[]])) == (["a"], 0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: mf.Problems(["a"], [1, 2]), "1 prompts but 2 answers"),
        (lambda: mf.Problems(["a", "b"], [1, 2.5]), "Problem 1"),
        (lambda: mf.Problems(["a"], [float("nan")]), "whole number"),
        (lambda: mf.Problems("a", 1), "even for one"),
        (lambda: mf.addition(templates="{a} and {c}"), "must hold"),
        (lambda: mf.addition(operands=range(3)), "at least 10"),
        (lambda: mf.addition(operands=range(10**9)), "the limit is"),
    ],
)
def test_bad_input_is_explained(make, message):
    with pytest.raises(mf.InputError, match=message):
        make()


def test_problems_are_picked_by_any_array_of_rows():
    problems = mf.Problems(["a", "b", "c"], [0, 1, 2])
    for rows in (np.arange(3)[:0:-1], pd.Series([2, 1], index=[7, 8]), torch.tensor([2, 1]), (-1, 1)):
        assert problems[rows].answers == [2, 1]
    assert problems[torch.tensor([True, False, True])].answers == [0, 2]
    assert len(problems[[]]) == 0

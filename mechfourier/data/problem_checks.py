"""The answers, operands and spans that `Problems` is given, checked and in the form that it holds them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from reprlib import repr as brief
from typing import Any

import numpy as np

from mechfourier.core.errors import InputError
from mechfourier.data.operands import span_in
from mechfourier.data.token_rows import as_ids
from mechfourier.data.tokenizing import Answer

MAX_ANSWER = 2**53  # Tables hold predictions as floats, which are exact up to here.


def checked_answers(given: list[Any], *, are_ids: bool) -> list[Answer]:
    if are_ids:
        rows = [as_ids(ids if np.ndim(ids) else [ids], f"Row {row} of answers") for row, ids in enumerate(given)]
        return [ids[0] for ids in rows] if all(len(ids) == 1 for ids in rows) else list(map(tuple, rows))
    answers = [as_answer(answer, row) for row, answer in enumerate(given)]
    for row, answer in enumerate(answers):
        if type(answer) is not type(answers[0]):
            raise InputError(
                f"Problem {row} has the answer {brief(answer)}, and problem 0 has {brief(answers[0])}. "
                "Give them all as whole numbers, or all as text."
            )
    return answers


def as_answer(given: Any, row: int) -> Answer:
    if isinstance(given, str) and given:
        return str(given)
    try:
        return _whole("answer", given, row)
    except InputError as error:
        raise InputError(f"{error} Give any other as text, such as ' 2.5'.") from None


def named_spans(spans: Mapping[str, Iterable[Any]], prompts: Sequence[Any]) -> list[dict[str, range]]:
    by_row: list[dict[str, range]] = [{} for _ in prompts]
    for name, given in spans.items():
        if not isinstance(name, str) or name in ("last", "all"):
            raise InputError(f"A span cannot be called {name!r}. Name it with a word other than 'last' and 'all'.")
        if len(own := as_column(f"spans[{name!r}]", given)) != len(prompts):
            raise InputError(f"There are {len(prompts)} prompts but {len(own)} spans {name!r}. Give one for each.")
        for row, (prompt, span) in enumerate(zip(prompts, own, strict=True)):
            by_row[row][name] = span_in(prompt, span, where=f"The span {name!r} of problem {row}")
    return by_row


def _whole(name: str, given: Any, row: int) -> int:
    value = given.item() if hasattr(given, "item") and math.prod(given.shape) == 1 else given
    if isinstance(value, bool) or not isinstance(value, Real) or value % 1 != 0 or abs(value) > MAX_ANSWER:  # type: ignore[operator]
        raise InputError(f"Problem {row} has the {name} {brief(given)}. An {name} must be a whole number up to 2**53.")
    return int(value)  # type: ignore[call-overload]


def as_pair(pair: Any, row: int) -> tuple[int, int]:
    if not hasattr(pair, "__len__") or len(pair) != 2:
        raise InputError(f"Problem {row} has the operands {brief(pair)}. Give a pair (a, b) for each problem.")
    return _whole("operand", pair[0], row), _whole("operand", pair[1], row)


def as_column(name: str, values: Any) -> list[Any]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise InputError(f"{name}= takes one entry for each problem, not {brief(values)}.")
    return list(values)

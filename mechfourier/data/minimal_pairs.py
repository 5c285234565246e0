"""For each arithmetic problem, a source that differs from it in one digit or in the carry."""

import random
from collections.abc import Iterator, Mapping
from itertools import product

from mechfourier.core.errors import InputError, check_choice
from mechfourier.data.problems import Problems

Operands = tuple[int, int]
_CHANGES = {
    "units": ("ab", 1),
    "a units": ("a", 1),
    "b units": ("b", 1),
    "tens": ("ab", 10),
    "a tens": ("a", 10),
    "b tens": ("b", 10),
    "carry": ("ab", 1),
}
"""Which operands may change, and the value of the place that does."""


def with_sources(
    problems: Problems, answers: Mapping[Operands, int], change: str, seed: int
) -> tuple[Problems, Problems]:
    """The problems that have a source among `answers`, and those sources in the same phrasing."""
    check_choice("change", change, _CHANGES)
    templates = vars(problems)["_templates"]
    if not templates or problems.operands is None:
        raise InputError("Pairs are made from a task's templates, and these problems have none. Use mf.make_task.")
    rng, chosen = random.Random(seed), {}
    for row, own in enumerate(problems.operands):
        near = [other for other in _neighbours(own, change) if other in answers and _lengths(other) == _lengths(own)]
        if fitting := [other for other in near if _follows(answers[own], answers[other], change)]:
            chosen[row] = rng.choice(fitting)
    if not chosen:
        raise InputError(f"In this task no change of {change!r} leaves all other digits of the answer as they are.")
    kept = problems[list(chosen)]
    prompts = [templates[row].format(a=a, b=b) for row, (a, b) in chosen.items()]
    operands = list(chosen.values())
    return kept, kept._with(prompts=prompts, operands=operands, answers=[answers[own] for own in operands])


def _neighbours(operands: Operands, change: str) -> Iterator[Operands]:
    which, place = _CHANGES[change]
    a, b = (
        [_with_digit(own, place, digit) for digit in range(10)] if name in which else [own]
        for name, own in zip("ab", operands, strict=True)
    )
    return product(a, b)


def _follows(ours: int, theirs: int, change: str) -> bool:
    """Whether two answers differ in the one digit that the change should reach, so that no carry comes or goes."""
    place = 10 if change == "carry" else _CHANGES[change][1]
    is_one_digit = ours != theirs and _with_digit(ours, place, 0) == _with_digit(theirs, place, 0)
    return is_one_digit and _lengths((ours,)) == _lengths((theirs,)) and (change != "carry" or abs(ours - theirs) == 10)


def _with_digit(number: int, place: int, digit: int) -> int:
    size = abs(number) + (digit - abs(number) // place % 10) * place
    return size if number >= 0 else -size


def _lengths(numbers: tuple[int, ...]) -> list[int]:
    return [len(str(number)) for number in numbers]

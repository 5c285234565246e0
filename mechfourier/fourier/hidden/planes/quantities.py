"""The number that planes are fitted to, and which problems are held out of the fit."""

import zlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from reprlib import repr as brief
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechfourier.core.errors import InputError, check_choice
from mechfourier.data import Problems
from mechfourier.fourier.hidden.reading import Prompts, one_fact_decides, token_facts
from mechfourier.study import Numbers, Study

_OF_OPERANDS: dict[str, Callable[[int, int], float]] = {
    "a": lambda a, b: a,
    "b": lambda a, b: b,
    "a + b": lambda a, b: a + b,
    "a - b": lambda a, b: a - b,
}

QuantityLike = str | Callable[[int, int], float] | Sequence[float] | Tensor
"""The name "answer", "a", "b", "a + b" or "a - b"; a function of (a, b); or one value for each problem."""


@dataclass(frozen=True)
class Quantity:
    """A number for each problem."""

    name: str
    values: Float[Tensor, " problem"]

    @property
    def whole(self) -> bool:
        return bool((self.values % 1 == 0).all())


def numbered(model: Any, problems: Problems, numbers: Numbers) -> Problems:
    """The problems with numbers as their answers. A word stands for its place in `numbers`."""
    if isinstance(problems, Problems) and len(problems) and problems.are_numbers:
        return problems
    return replace(problems, answers=Study(model, problems, numbers).answers)


def quantity_of(problems: Problems, given: QuantityLike, option: str) -> Quantity:
    """The quantity that a user gave as this option."""
    values: Any = given
    name = "the values" if option == "of" else f"the {option}"
    if isinstance(given, str):
        check_choice(option, given, ["answer", *_OF_OPERANDS])
        name = given
        values = problems.answers if given == "answer" else _of_operands(problems, _OF_OPERANDS[given], option)
    elif callable(given):
        values = _of_operands(problems, given, option)
    return Quantity(name, one_for_each(problems, values, option))


def one_for_each(problems: Problems, given: Any, option: str) -> Float[Tensor, " problem"]:
    try:
        values = torch.tensor(given.tolist() if hasattr(given, "tolist") else given, dtype=torch.float64)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        values = torch.empty(0)
    if values.shape != (len(problems),) or not values.isfinite().all():
        raise InputError(
            f"{option}= must give one finite number for each of the {len(problems):,} problems, not {brief(given)}."
        )
    return values


def _of_operands(problems: Problems, function: Callable[[int, int], float], option: str) -> list[float]:
    if problems.operands is None:
        raise InputError(
            f"{option}= needs the operands, and these problems do not know theirs. Use a task such as mf.addition(), "
            "give operands= to mf.Problems, or pass one value for each problem."
        )
    return [function(a, b) for a, b in problems.operands]


def decoy_of(problems: Problems, real: Quantity, given: QuantityLike | None) -> Quantity | None:
    """By default the answer gets a quantity that is as easy to compute, and that the task has no use for."""
    if isinstance(given, str) and given == "auto":
        if problems.operands is None or real.values.tolist() != problems.answers:
            return None
        given = "a + b" if quantity_of(problems, "a - b", "decoy").values.equal(real.values) else "a - b"
    decoy = None if given is None else quantity_of(problems, given, "decoy")
    if decoy is not None and decoy.values.equal(real.values):
        raise InputError("decoy= is the same number as of=. Give another, or None.")
    return decoy


def questions(problems: Problems) -> list[Hashable]:
    """What makes each problem the same as another: its operands in either order, or else its prompt."""
    if problems.operands is None:
        return list(problems.prompts)
    return [tuple(sorted(pair)) for pair in problems.operands]


def checksums(problems: Problems) -> Int[Tensor, " problem"]:
    return torch.tensor([zlib.crc32(ascii(question).encode()) for question in questions(problems)])


def held_out_together(problems: Problems, prompts: Prompts, values: list[float]) -> Sequence[Hashable]:
    """A key for each problem. A fit that has seen one problem is never scored on another with the same key.

    Where one token or one operand decides the value, any function of the value could be looked up, so the key is the
    value itself.
    """
    facts = [token_facts(prompt) for prompt in prompts]
    for own, (a, b) in zip(facts, problems.operands or (), strict=False):
        own |= {("a", a), ("b", b)}
    return values if one_fact_decides(facts, values) else questions(problems)

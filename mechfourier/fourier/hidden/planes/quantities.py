"""The number that planes are fitted to, and which problems are held out of the fit."""

import zlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from reprlib import repr as brief
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechfourier.core.errors import InputError, check_choice
from mechfourier.data.problems import Problems
from mechfourier.fourier.hidden.reading import Prompts, one_fact_decides, token_facts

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
    wanted = f"{option}= must give one finite number for each of the {len(problems):,} problems"
    if not hasattr(given, "__len__") or len(given) != len(problems):
        raise InputError(f"{wanted}, but gives {brief(given)}.")
    try:
        values = torch.tensor(given.tolist() if hasattr(given, "tolist") else given, dtype=torch.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{wanted}, but gives {brief(given)}.") from error
    if values.ndim != 1 or not values.isfinite().all():
        raise InputError(f"{wanted}, but gives {brief(given)}.")
    return values


def _of_operands(problems: Problems, function: Callable[[int, int], float], option: str) -> list[float]:
    if problems.operands is None:
        raise InputError(
            f"{option}= needs the operands, and these problems do not know theirs. Use a task such as mf.addition(), "
            "give operands= to mf.Problems, or pass one value for each problem."
        )
    return [function(a, b) for a, b in problems.operands]


def usual_decoy(problems: Problems, real: Quantity) -> Quantity | None:
    """A quantity as easy to compute as the answer, which the task has no use for."""
    if problems.operands is None or real.values.tolist() != problems.answers:
        return None
    difference = quantity_of(problems, "a - b", "decoy")
    return quantity_of(problems, "a + b", "decoy") if difference.values.equal(real.values) else difference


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
    if one_fact_decides(facts, values):
        return values
    return questions(problems)

"""Every pair of residues, as the tokens that a model without a tokenizer reads."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from reprlib import repr as brief
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from mechfourier.core.errors import InputError, check_choice, check_count
from mechfourier.data import Problems
from mechfourier.study import Study

MAX_MODULUS = 400  # The logits of all pairs are held at once, and they grow as its cube.
UNDEFINED = -1
OPERATIONS = {"addition": operator.add, "subtraction": operator.sub, "multiplication": operator.mul}

Operation = str | Callable[[int, int], int | None]


@dataclass(frozen=True, eq=False)
class Pairs:
    """All pairs `(a, b)` modulo p. Row `a * p + b` belongs to that pair.

    Attributes:
        answers: Each pair's answer, or `UNDEFINED`.
        name: What the operation is called.
        sign: The token between the operands, if there is one.
        equals: The token after them, if there is one.
    """

    answers: Int[Tensor, "a b"]
    name: str
    sign: int | None = None
    equals: int | None = None

    @property
    def modulus(self) -> int:
        return len(self.answers)

    @property
    def is_addition(self) -> bool:
        residues = torch.arange(self.modulus)
        return self.answers.equal((residues[:, None] + residues) % self.modulus)

    @property
    def operand_positions(self) -> tuple[int, int]:
        return (0, 1) if self.sign is None else (0, 2)

    def prompt(self, a: Any, b: Any) -> list[Any]:
        return [token for token in (a, self.sign, b, self.equals) if token is not None]

    def rows(self) -> list[list[int]]:
        return [self.prompt(a, b) for a, b in product(range(self.modulus), repeat=2)]

    def problems(self, *, every: bool = False) -> Problems:
        """The pairs that have an answer; or `every` pair, with 0 for any that has none."""
        answers = self.answers.flatten()
        problems = Problems.from_tokens(self.rows(), answers.clamp(min=0), operand_positions=self.operand_positions)
        return problems if every else problems[answers != UNDEFINED]

    def facts(self) -> dict[str, Any]:
        """For a result's provenance."""
        prompt = f"[{', '.join(map(str, self.prompt('a', 'b')))}]"
        return {"modulus": self.modulus, "operation": self.name, "prompt": prompt}


def answers_of(operation: Operation, modulus: int) -> Int[Tensor, "a b"]:
    check_count("modulus", modulus, 3, MAX_MODULUS)
    if not callable(operation):
        check_choice("operation", operation, OPERATIONS)
        operation = OPERATIONS[operation]
    answers = []
    for a, b in product(range(modulus), repeat=2):
        answer = operation(a, b)
        if answer is not None and not hasattr(answer, "__index__"):
            raise InputError(
                f"operation= gives {brief(answer)} for ({a}, {b}). It must give a whole number, or None to leave the "
                "pair out."
            )
        answers.append(UNDEFINED if answer is None else int(answer) % modulus)
    if set(answers) == {UNDEFINED}:
        raise InputError("operation= gives None for every pair, so there is nothing to score.")
    return torch.tensor(answers).view(modulus, modulus)


def pairs_for(
    model: Any,
    modulus: int,
    operation: Operation = "addition",
    equals: int | bool | None = None,
    sign: int | None = None,
) -> Pairs:
    """The pairs as this model reads them. The arguments are those of `modular_problems`."""
    parts = Study(model).parts
    parts.require_head("Modular arithmetic", "causal")
    if parts.has_tokenizer:
        raise InputError(
            f"This is for a model whose token ids are the residues, but {parts.name} has a tokenizer. Give it text: "
            "mf.modular_addition(p) makes problems for the lens, the filters and operand_grid."
        )
    answers = answers_of(operation, modulus)
    if modulus > min(parts.vocab_size, parts.n_logits):
        raise InputError(
            f"The modulus {modulus} needs as many tokens and logits, but {parts.name} has {parts.vocab_size} "
            f"tokens and {parts.n_logits} logits."
        )
    if equals is None:
        equals = sign is None and parts.vocab_size > modulus and parts.context > 2
    if isinstance(equals, bool):
        equals = modulus if equals else None
    for name, token in (("equals", equals), ("sign", sign)):
        if token is not None:
            check_count(name, token, 0)
            if token >= parts.vocab_size:
                raise InputError(f"{name}={token}, but this model's tokens run from 0 to {parts.vocab_size - 1}.")
    name = operation if isinstance(operation, str) else getattr(operation, "__name__", "").strip("<>")
    pairs = Pairs(answers, name if name not in ("", "lambda") else "the operation", sign, equals)
    if len(pairs.prompt(0, 0)) > parts.context:
        raise InputError(
            f"The prompt {pairs.facts()['prompt']} does not fit this model's context of {parts.context} tokens."
        )
    return pairs

"""Arithmetic tasks: every pair of operands, phrased and split so that no pair is in two splits."""

import operator
import random
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from string import Formatter
from typing import Any

from mechfourier.core.errors import InputError, check_choice, check_count
from mechfourier.data.minimal_pairs import with_sources
from mechfourier.data.problems import Problems

MAX_PAIRS = 5_000_000
_OPERANDS = range(261)

ADDITION = (
    "Total of {a} and {b}. Answer:",
    "Add together {a} and {b}. Answer:",
    "Calculate {a} + {b}. Answer:",
    "What is the sum of {a} and {b}? Answer:",
    "Put together {a} and {b}. Answer:",
)
MULTIPLICATION = (
    "What is the product of {a} and {b}? Answer:",
    "Find the product of {a} multiplied by {b}. Answer:",
    "Calculate {a} times {b}. Answer:",
    "{a} multiplied by {b} equals what? Answer:",
    "Multiplication of {a} with {b}. Answer:",
)
SUBTRACTION = ("Calculate {a} - {b}. Answer:", "What is {a} minus {b}? Answer:", "From {a} take away {b}. Answer:")

Templates = str | Sequence[str]
Fact = tuple[int, int, int]


@dataclass(frozen=True)
class Task:
    """Three splits of problems. `mf.addition`, `mf.make_task` and their kin build these.

    Attributes:
        train: The problems to train or to fit on.
        validation: The problems on which to choose something, such as periods or a layer.
        test: The problems on which to score.
        name: What results call the task.
        templates: The prompts, with `{a}` and `{b}`, that the problems were made from.
        train_facts: Every `(a, b, answer)` of the training split, in each order that the task allows.
    """

    train: Problems
    validation: Problems
    test: Problems
    name: str = "custom"
    templates: tuple[str, ...] = field(default=(), repr=False)
    train_facts: tuple[Fact, ...] = field(default=(), repr=False)
    """Every (a, b, answer) of the training split, in each order that the task allows."""

    def few_shot(self, k: int = 4, *, seed: int = 0) -> "Task":
        """The task with the same solved examples before every prompt.

        Args:
            k: How many examples to show. They are taken out of the training split.
            seed: Fixes which training problems become the examples.
        """
        check_count("k", k, 0)
        if k >= len(self.train):
            raise InputError(f"k={k} examples would use up the training split, which has {len(self.train)} problems.")
        order = list(range(len(self.train)))
        random.Random(seed).shuffle(order)
        examples = self.train[order[:k]]
        return replace(
            self,
            train=self.train[sorted(order[k:])].with_examples(examples),
            validation=self.validation.with_examples(examples),
            test=self.test.with_examples(examples),
            train_facts=(),
        )

    def pairs(self, change: str, *, seed: int = 0) -> tuple[Problems, Problems]:
        """Test problems, and for each a source for `mf.trace`: another of the task's sums, in the same phrasing.

        The two answers differ in one digit alone. A problem that has no such source is left out.

        Args:
            change: "a units", "b units", "a tens" or "b tens" changes that one digit, and keeps the carries. "units"
                or "tens" may change it in both operands. "carry" changes both units digits, so that the answer keeps
                its own and moves by ten.
            seed: Fixes which source each problem gets.
        """
        answers = {(a, b): answer for a, b, answer in self.train_facts}
        for split in (self.train, self.validation, self.test):
            answers |= dict(zip(split.operands or (), split.answers, strict=False))
        return with_sources(self.test, answers, change, seed)


def make_task(
    answer: Callable[[int, int], int | None],
    templates: Templates,
    *,
    operands: Iterable[int] = _OPERANDS,
    second_operands: Iterable[int] | None = None,
    name: str = "custom",
    seed: int = 0,
) -> Task:
    """A task from any function of two operands, split 80/10/10 by unordered pair.

    Each pair appears once, in a random order and phrasing.

    Args:
        answer: The answer for (a, b), or None to leave that ordered pair out.
        templates: One prompt or several, with `{a}` and `{b}` for the operands.
        operands: The values of `a`, and of `b` unless `second_operands` is given.
        second_operands: The values of `b`.
        name: What results call the task.
        seed: Fixes the split, the orders and the phrasings.
    """
    templates = _checked_templates(templates)
    first = _operand_values(operands)
    second = first if second_operands is None else _operand_values(second_operands)
    if len(first) * len(second) > MAX_PAIRS:
        raise InputError(f"These operands make {len(first) * len(second):,} pairs; the limit is {MAX_PAIRS:,}.")
    orders: dict[tuple[int, int], list[Fact]] = {}
    for a in first:
        for b in second:
            if (value := answer(a, b)) is not None:
                orders.setdefault((min(a, b), max(a, b)), []).append((a, b, value))
    rng = random.Random(seed)
    pairs = list(orders.values())
    rng.shuffle(pairs)

    def phrase(part: list[list[Fact]]) -> Problems:
        facts = [rng.choice(pair) for pair in part]
        return Problems._phrased([rng.choice(templates) for _ in facts], facts)

    train, validation, test = _split(pairs)
    facts = tuple(fact for pair in train for fact in pair)
    return Task(phrase(train), phrase(validation), phrase(test), name, templates, facts)


def split_problems(problems: Problems, *, seed: int = 0) -> Task:
    """Split your own problems 80/10/10 into a `Task`. Copies of one prompt stay in one split.

    Args:
        problems: The problems to split.
        seed: Fixes which problems go into which split.
    """
    copies: dict[str, list[int]] = {}
    for row, prompt in enumerate(problems.prompts):
        copies.setdefault(prompt, []).append(row)
    groups = list(copies.values())
    random.Random(seed).shuffle(groups)
    train, validation, test = (problems[[row for group in part for row in group]] for part in _split(groups))
    return Task(train, validation, test)


def addition(*, operands: Iterable[int] = _OPERANDS, templates: Templates = ADDITION, seed: int = 0) -> Task:
    """The addition task of Zhou et al., split 80/10/10 by unordered pair.

    Args:
        operands: The values that `a` and `b` take.
        templates: One prompt or several, with `{a}` and `{b}` for the operands. By default, five phrasings such as
            "Total of {a} and {b}. Answer:". The paper's other format is "{a},{b}+".
        seed: Fixes the split, the order of each pair's operands and its phrasing.
    """
    return make_task(operator.add, templates, operands=operands, name="addition", seed=seed)


def subtraction(*, operands: Iterable[int] = _OPERANDS, templates: Templates = SUBTRACTION, seed: int = 0) -> Task:
    """The task a − b for every pair with a ≥ b, split 80/10/10.

    Args:
        operands: The values that `a` and `b` take.
        templates: One prompt or several, with `{a}` and `{b}` for the operands. By default, three phrasings such as
            "Calculate {a} - {b}. Answer:".
        seed: Fixes the split and each pair's phrasing.
    """
    return make_task(
        lambda a, b: a - b if a >= b else None, templates, operands=operands, name="subtraction", seed=seed
    )


def multiplication(
    *,
    max_product: int = 10_000,
    operands: Iterable[int] = _OPERANDS,
    templates: Templates = MULTIPLICATION,
    seed: int = 0,
) -> Task:
    """The multiplication task of Zhou et al., split 80/10/10 by unordered pair.

    Args:
        max_product: Pairs whose product is larger than this are left out.
        operands: The values that `a` and `b` take.
        templates: One prompt or several, with `{a}` and `{b}` for the operands. By default, five phrasings such as
            "Calculate {a} times {b}. Answer:".
        seed: Fixes the split, the order of each pair's operands and its phrasing.
    """

    def product(a: int, b: int) -> int | None:
        return a * b if a * b <= max_product else None

    return make_task(product, templates, operands=operands, name="multiplication", seed=seed)


def modular_addition(
    modulus: int, *, operands: Iterable[int] | None = None, templates: Templates | None = None, seed: int = 0
) -> Task:
    """The task (a + b) mod p as text, split 80/10/10 by unordered pair.

    For a model without a tokenizer, use `mf.fourier.modular_problems`.

    Args:
        modulus: The p of (a + b) mod p, at least 2.
        operands: The values that `a` and `b` take. By default, 0 to p − 1.
        templates: One prompt or several, with `{a}` and `{b}` for the operands. By default, "Calculate {a} + {b} modulo
            p. Answer:" with p written out.
        seed: Fixes the split, the order of each pair's operands and its phrasing.
    """
    check_count("modulus", modulus, 2)
    return make_task(
        lambda a, b: (a + b) % modulus,
        templates or f"Calculate {{a}} + {{b}} modulo {modulus}. Answer:",
        operands=range(modulus) if operands is None else operands,
        name=f"addition modulo {modulus}",
        seed=seed,
    )


def named_task(name: str, **options: Any) -> Task:
    """The task called "addition", "subtraction", "multiplication", or "addition-mod-M" for any modulus M."""
    if found := re.fullmatch(r"addition-mod-(\d+)", name):
        return modular_addition(int(found[1]), **options)
    makers: dict[str, Any] = {"addition": addition, "subtraction": subtraction, "multiplication": multiplication}
    check_choice("task", name, [*makers, "addition-mod-113"])
    return makers[name](**options)


def _operand_values(operands: Iterable[int]) -> Sequence[int]:
    if not isinstance(operands, Iterable):
        raise InputError("Operands are given as their values, such as range(100).")
    values = operands[: MAX_PAIRS + 1] if isinstance(operands, range) else list(islice(operands, MAX_PAIRS + 1))
    if len(values) > MAX_PAIRS:
        raise InputError(f"These operands make too many pairs; the limit is {MAX_PAIRS:,}.")
    return values if isinstance(values, range) else sorted(set(values))


def _split(items: list) -> tuple[list, list, list]:
    if len(items) < 10:
        raise InputError(f"There are {len(items)} distinct problems, and an 80/10/10 split needs at least 10.")
    held_out = len(items) // 10
    return items[: -2 * held_out], items[-2 * held_out : -held_out], items[-held_out:]


def check_template(template: str, *fields: str) -> None:
    """Refuse a template that does not hold exactly these fields, or that cannot write a number into them.

    Args:
        template: Text for `str.format`.
        *fields: The names that it must hold, such as "a" and "b".
    """
    if not isinstance(template, str):
        raise InputError(f"A template is text, such as '{{a}} + {{b}} =', not {type(template).__name__}.")
    shown = repr(template[:80])
    try:
        parts = [(name, spec) for _, name, spec, _ in Formatter().parse(template) if name is not None]
    except ValueError as error:
        raise InputError(f"The template {shown} has a stray brace. Write a literal one twice.") from error
    if {name for name, _ in parts} != set(fields):
        wanted = " and ".join(f"{{{name}}}" for name in fields)
        raise InputError(f"The template {shown} must hold {wanted}, and no other field.")
    if any(re.search(r"\d{3}|\{", spec or "") for _, spec in parts):
        raise InputError(f"The template {shown} must give each field a fixed width of under 100 characters.")
    try:
        template.format(**dict.fromkeys(fields, 0))
    except ValueError as error:
        raise InputError(f"The template {shown} cannot write a number: {error}.") from error


def _checked_templates(templates: Templates) -> tuple[str, ...]:
    templates = (templates,) if isinstance(templates, str) else tuple(templates)
    if not templates:
        raise InputError("templates= is empty. Give at least one, such as '{a},{b}+'.")
    for template in templates:
        check_template(template, "a", "b")
    return templates

"""The user's own problems."""

import re

import pandas as pd

from mechfourier.core.errors import InputError, warn
from mechfourier.core.files import PathLike
from mechfourier.data.labels import is_meant_for_numbers
from mechfourier.data.problem_checks import MAX_ANSWER
from mechfourier.data.problems import Problems
from mechfourier.data.tables import Column, Table, read_table


def read_problems(source: PathLike | pd.DataFrame, *, encoding: str | None = None) -> Problems:
    """Problems from a table with the columns `prompt` and `answer`, and optionally the operands `a` and `b`.

    Answers are whole numbers, unless most are words. Then each is a text, which keeps its spaces: " Ann".

    Args:
        source: A CSV, TSV, JSON, JSON Lines, Parquet or Excel file, or a DataFrame.
        encoding: The file's encoding. By default it is detected.
    """
    required = {"prompt": ("prompt",), "answer": ("answer",)}
    table = read_table(source, required, {"operand a": ("a",), "operand b": ("b",)}, encoding=encoding)
    prompts = table["prompt"].texts()
    answers = _answers(table["answer"], prompts)
    return Problems(prompts, answers, origins=table["prompt"].origins, operands=_operands(table))


def _answers(column: Column, prompts: list[str]) -> list[int] | list[str]:
    if not all(isinstance(cell, str) and cell.strip() for cell in column.cells) or is_meant_for_numbers(column):
        return column.whole_numbers(MAX_ANSWER)
    answers = column.strings()
    for row, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
        if not column.is_exact and re.fullmatch(r"[\w:?.,=]\w", prompt[-1] + answer[0], re.ASCII):
            raise column.refusal(
                row, "which is not a number, and would run into its prompt. Start it with a space, or use JSON."
            )
    return answers


def _operands(table: Table) -> list[tuple[int, int]] | None:
    """The columns `a` and `b`, if both hold whole numbers throughout. Columns of words are about something else."""
    if "operand a" not in table or "operand b" not in table:
        return None
    a, b = table["operand a"], table["operand b"]
    try:
        return list(zip(a.whole_numbers(MAX_ANSWER), b.whole_numbers(MAX_ANSWER), strict=True))
    except InputError as error:
        if any(a.are_numbers()) and any(b.are_numbers()):
            warn(f"The columns a and b are not taken for operands: {error}")
        return None

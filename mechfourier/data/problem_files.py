"""The user's own problems."""

import pandas as pd

from mechfourier.core.errors import InputError, warn
from mechfourier.core.files import PathLike
from mechfourier.data.problems import MAX_ANSWER, Problems
from mechfourier.data.tables import Table, read_table


def read_problems(source: PathLike | pd.DataFrame, *, encoding: str | None = None) -> Problems:
    """Problems from a table with the columns `prompt` and `answer`, and optionally the operands `a` and `b`.

    Args:
        source: A CSV, TSV, JSON, JSON Lines, Parquet or Excel file, or a DataFrame.
        encoding: The file's encoding. By default it is detected.
    """
    required = {"prompt": ("prompt",), "answer": ("answer",)}
    table = read_table(source, required, {"operand a": ("a",), "operand b": ("b",)}, encoding=encoding)
    answers = table["answer"].whole_numbers(MAX_ANSWER)
    return Problems(table["prompt"].texts(), answers, origins=table["prompt"].origins, operands=_operands(table))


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

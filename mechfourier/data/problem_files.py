"""The user's own problems."""

import pandas as pd

from mechfourier.core.errors import InputError
from mechfourier.core.files import PathLike
from mechfourier.data.problems import MAX_ANSWER, Problems
from mechfourier.data.tables import read_table


def read_problems(source: PathLike | pd.DataFrame) -> Problems:
    """Problems from the columns `prompt` and `answer` of a CSV, TSV, JSON or JSON Lines file, or of a DataFrame."""
    rows = read_table(source, {"prompt": ("prompt",), "answer": ("answer",)})
    answers = [row.whole_number("answer") for row in rows]
    for row, answer in zip(rows, answers, strict=True):
        if abs(answer) > MAX_ANSWER:
            raise InputError(f"{row.where} has an answer above the limit of 2**53.")
    return Problems([row.text("prompt") for row in rows], answers, origins=[row.where for row in rows])

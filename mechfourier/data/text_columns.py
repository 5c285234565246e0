"""Which of a table's columns are its texts."""

from collections.abc import Mapping

from mechfourier.core.errors import warn
from mechfourier.data.messages import brief
from mechfourier.data.tables import Table, Wanted

TEXT_COLUMNS = ("text", "sentence", "sentence1", "premise", "question", "question1", "sequence", "content")
PAIR_COLUMNS = ("pair", "text_pair", "sentence2", "hypothesis", "question2")
SECOND_TEXTS: Wanted = {"pair": PAIR_COLUMNS, "other text": TEXT_COLUMNS}
"""What a table may have beside its first text: a pair's second half, or another column that might have been first."""


def text_roles(headers: Mapping[str, object]) -> list[str]:
    """The roles of the one or two columns that make up an example, in order, given the header of each role."""
    roles = [role for role in ("text", "pair") if role in headers]
    if "other text" not in headers:
        return roles
    names = [str(headers[role]).strip().lower() for role in (*roles, "other text")]
    if names == ["sentence", "question"]:  # As in QNLI, the question comes first.
        return ["other text", "text"]
    warn_unread(headers["text"], headers["other text"])
    return roles


def texts_and_pairs(table: Table) -> tuple[list[str], list[str] | None]:
    first, *second = text_roles({role: column.headers[0] for role, column in table.items()})
    return table[first].texts(), table[second[0]].texts() if second else None


def warn_unread(read: object, unread: object) -> None:
    warn(
        f"The texts are taken from the column {brief(read)}, and the column {brief(unread)} is left out. "
        "To read both, join them, or name them in mf.read_labelled(text=..., pair=...)."
    )

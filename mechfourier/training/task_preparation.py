"""A labelled task as a classifier takes it: its labels numbered, and its texts within a length."""

import copy
from dataclasses import replace
from typing import Any

from transformers import PreTrainedTokenizerBase

from mechfourier.core.errors import InputError, warn
from mechfourier.data.labelled import Labelled
from mechfourier.data.labelled_tasks import LabelledTask
from mechfourier.data.media import Images

_CORRELATIONS = {"pearson", "spearman"}


def class_names(task: LabelledTask) -> list[str]:
    """The classes in the order that the model numbers them. A regression has the one output "score"."""
    labels = {label for split in (task.train, *task.evaluation.values()) for label in split.labels or ()}
    if len({isinstance(label, str) for label in labels}) > 1:
        raise InputError(f"Some labels of {task.name} are names and some are numbers. Use one kind in every split.")
    if any(isinstance(label, float) for label in labels) or _CORRELATIONS.intersection(task.metrics):
        if for_classes := sorted(set(task.metrics) - _CORRELATIONS):
            raise InputError(f"{task.name} predicts a score, which has no {for_classes[0]}. Use pearson or spearman.")
        return ["score"]
    spellings = {str(label).casefold(): str(label) for label in sorted(labels)}
    names = list(task.train.classes or spellings.values())
    if len(names) < 2:
        raise InputError(f"Every label of {task.name} is {names[0]!r}, so there is nothing to learn.")
    return names


def numbered(task: LabelledTask) -> LabelledTask:
    """The task with each label as a place among its classes, so that labels 1 to 5 are not taken for places."""
    names = class_names(task)
    if task.train.classes or names == ["score"]:
        return task
    places = {name.casefold(): place for place, name in enumerate(names)}

    def renumbered(split: Labelled | Images) -> Labelled | Images:
        return replace(split, labels=[places[str(label).casefold()] for label in split.labels or ()], classes=names)

    splits = {name: renumbered(split) for name, split in task.evaluation.items()}
    return replace(task, train=renumbered(task.train), evaluation=splits)


def shortened(task: LabelledTask, tokenizer: Any, limit: int) -> tuple[LabelledTask, list[str]]:
    """The task with its long texts cut where the tokenizer truncates them, and a note if there were any."""
    if isinstance(task.train, Images):
        return task, []
    tokenizer = copy.deepcopy(tokenizer)  # It remembers its last truncation, and would be saved with that.
    tokenizer.truncation_side = "right"
    cut = 0

    def within_limit(split: Any) -> Labelled:
        nonlocal cut
        columns = [list(column) for column in (split.texts, split.pairs) if column is not None]
        for row, ids in enumerate(tokenizer(*columns, verbose=False)["input_ids"]):
            if len(ids) > limit:
                cut += 1
                kept = _truncated(tokenizer, [column[row] for column in columns], limit)
                for column, text in zip(columns, kept, strict=True):
                    column[row] = text
        return replace(split, texts=columns[0], pairs=None if split.pairs is None else columns[1])

    splits = {name: within_limit(split) for name, split in task.evaluation.items()}
    task = replace(task, train=within_limit(task.train), evaluation=splits)
    if not cut:
        return task, []
    return task, [warn(f"{cut:,} texts of {task.name} were shortened to max_tokens={limit}.")]


def _truncated(tokenizer: PreTrainedTokenizerBase, texts: list[str], limit: int) -> list[str]:
    """What the tokenizer keeps of a text, or of a pair, when it truncates to `limit` tokens."""
    if not tokenizer.is_fast:  # Such as ESM's. It gives no offsets.
        rows = [tokenizer.encode(text, add_special_tokens=False, verbose=False) for text in texts]
        surplus = len(tokenizer.encode(*texts, verbose=False)) - limit
        *rows, _ = tokenizer.truncate_sequences(*rows, num_tokens_to_remove=surplus)
        return [tokenizer.decode(row) for row in rows if row is not None]
    owners = tokenizer(*texts, truncation=True, max_length=limit).sequence_ids()
    kept = []
    for index, text in enumerate(texts):
        spans = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)["offset_mapping"]
        count = owners.count(index)
        if count < len(spans):
            # The two differ after a space, and where the cut falls between the bytes of one character.
            end_of_kept, start_of_dropped = spans[count - 1][1], spans[count][0]
            text = text[: min(end_of_kept, start_of_dropped)]
        kept.append(text)
    return kept

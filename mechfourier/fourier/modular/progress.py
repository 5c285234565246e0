"""The measures of modular arithmetic through a series of checkpoints, after Nanda et al. 2023."""

import os
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd
import torch
from jaxtyping import Bool
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.edit import Indices, as_list
from mechfourier.core.errors import InputError
from mechfourier.core.options import progress
from mechfourier.core.result import Result, provenance
from mechfourier.core.verdicts import check_controls, listed
from mechfourier.data import Problems, read_record
from mechfourier.fourier.modular.pairs import Operation, answers_of, pairs_for
from mechfourier.fourier.modular.readings import PairReadings
from mechfourier.fourier.modular.restriction import as_frequencies
from mechfourier.plots import charts
from mechfourier.plots import modular as plots
from mechfourier.study import COMPETENT, as_series

FITTED, UNGENERALISED, GENERALISED = 0.99, 0.5, 0.99
"""To grok is to have under 50% of the test pairs on first having 99% of the training pairs, and later over 99%."""


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class ModularProgress(Result):
    """By `checkpoint` and `step`: accuracy and loss, the restricted and excluded loss, and the algorithm's measures.

    Columns that start with `train_` or `test_`, and `excluded_train_loss`, are there if the training pairs are known.

    Attributes:
        key_frequencies: The last checkpoint's, which are followed through all of them.
        algorithm: The last checkpoint's, as in `modular_analysis`.
        frequencies: By `checkpoint` and `frequency`, the `share` of the logits' power.
        first_fit: The `step` at which 99% of the training pairs were first right, and the `test_accuracy` then. It is
            exact for a run of the grokking preset, and otherwise the first such checkpoint. None if there is none.
        grokked: Whether under 50% of the test pairs were right then, and over 99% in the end. None if they are unknown.
    """

    title = "Grokking"
    glossary: ClassVar = {
        "checkpoint": ("label", "The checkpoint's name."),
        "train_accuracy": ("share", "The share of the training pairs that are right."),
        "test_accuracy": ("share", "The share of the other pairs that are right."),
        "restricted_loss": ("number", "The loss on all pairs with only the key frequencies in the logits."),
        "restricted_control": ("number", "Its mean for as many other frequencies."),
        "excluded_loss": ("number", "The loss on all pairs without the key frequencies in the logits."),
        "excluded_train_loss": ("number", "That loss on the training pairs. It is low while they are memorised."),
        "key_share": ("share", "The key frequencies' share of the logits' power."),
    }

    key_frequencies: list[int]
    algorithm: str | None
    frequencies: pd.DataFrame
    first_fit: dict[str, Any] | None
    grokked: bool | None

    def summary(self) -> str:
        last = self.table.iloc[-1]
        if last["accuracy"] < COMPETENT:
            return f"{self._story()} There is no mechanism to follow."
        return (
            f"{self._story()} Key frequencies: {listed(self.key_frequencies) or 'none'}. In the end the loss is "
            f"{last['loss']:.3g}: {last['restricted_loss']:.3g} with only these in the logits, and "
            f"{last['excluded_loss']:.3g} without them."
        )

    def _story(self) -> str:
        last = self.table.iloc[-1]
        if self.grokked is None:
            return f"In the end {last['accuracy']:.1%} of all pairs are right. Give train= to see if it groks."
        ending = f"{last['test_accuracy']:.1%} of the test pairs at {last['checkpoint']}"
        if self.first_fit is None:
            return f"It has not grokked: it never had 99% of the training pairs, and has {ending}."
        step = self.first_fit["step"]
        when = "when" if step is None else f"at step {step:,}, when"
        finding = "grokked" if self.grokked else "has not grokked"
        if not self.grokked and last["test_accuracy"] > GENERALISED:
            finding = "generalised too early to call it grokking"
        return (
            f"It {finding}: it had {self.first_fit['test_accuracy']:.1%} of "
            f"the test pairs {when} it first had 99% of the training pairs, and has {ending}."
        )

    def overview(self) -> pd.DataFrame:
        """The accuracies beside the restricted and excluded loss."""
        columns = list(self.glossary) if "test_accuracy" in self.table else ["checkpoint", "accuracy", *self.glossary]
        return self.table[[name for name in dict.fromkeys(columns) if name in self.table]]

    def figure(self) -> Figure:
        title = f"Learning {self.provenance['operation']} modulo {self.provenance['modulus']}"
        return plots.progress_curves(self.table, self._axis(), title=title)

    def figures(self) -> list[Figure]:
        """Accuracy and loss, the frequencies as they form, and the algorithm's measures."""
        axis = self._axis()
        return [
            self.figure(),
            charts.heatmaps(self.frequencies, axis, "frequency", "share", title="The logits' power by frequency"),
            plots.measure_curves(self.table, axis, title="The algorithm's measures"),
        ]

    def _axis(self) -> str:
        steps = self.table["step"]
        return "step" if steps.notna().all() and steps.is_unique else "checkpoint"


def modular_progress(
    checkpoints: Any,
    modulus: int | None = None,
    *,
    operation: Operation | None = None,
    equals: int | bool | None = None,
    sign: int | None = None,
    train: Any = None,
    frequencies: Indices | None = None,
    controls: int = 19,
    seed: int = 0,
    device: str | None = None,
) -> ModularProgress:
    """Follow the last checkpoint's key frequencies back through training. One model is loaded at a time.

    Args:
        checkpoints: The folder of a grokking run, or a list of what `mf.load` opens, or a dictionary from each step
            or name to a model. They are put in the order of their steps, if all their names give one.
        modulus: The p of (a + b) mod p. A grokking run's folder records it, and its operation and training pairs.
        operation: What the model computes, as in `modular_analysis`. By default, addition.
        equals: The id of the "=" token, or False for none, with the default of `modular_analysis`.
        sign: The id of a token that stands between the operands.
        train: The training pairs, as a list or tensor of `(a, b)`, or as problems that know their operands. All other
            pairs are the test pairs.
        frequencies: Follow these, in place of the last checkpoint's key frequencies.
        controls: How many random sets of other frequencies are restricted to and excluded too.
        seed: Fixes the controls, and the one logit of each pair whose gradients are compared.
        device: Where to run the models that are loaded.
    """
    check_controls(controls)
    series = [(_step_of(entry), entry) for entry in as_series(checkpoints)]
    if all(step is not None for step, _ in series):
        series.sort(key=lambda own: own[0] or 0)
    record = read_record(Path(checkpoints).expanduser()) if isinstance(checkpoints, str | os.PathLike) else {}
    recorded = record.get("settings", {})
    if (modulus := recorded.get("modulus") if modulus is None else modulus) is None:
        raise InputError("These checkpoints do not record their modulus. Give it, as in modular_progress(models, 113).")
    operation = recorded.get("operation", "addition") if operation is None else operation
    answers_of(operation, modulus)
    first_fit = record.get("first_fit") if train is None else None
    if train is None and "train_rows" in record and modulus == recorded["modulus"]:
        train = [divmod(row, modulus) for row in record["train_rows"]]
    trained = None if train is None else _training_pairs(train, modulus)

    def measure(keys: list[int] | None, model: Any) -> dict[str, Any]:
        """Nothing that is returned holds the model."""
        read = PairReadings(model, pairs_for(model, modulus, operation, equals, sign), keys, 1, seed)
        kept = {"shares": read.shares.tolist(), "keys": read.keys, "algorithm": read.algorithm}
        return kept | {"row": _row(read, trained, controls), "facts": read.pairs.facts()}

    last = series[-1][1].use(partial(measure, as_frequencies(frequencies, modulus)), device)
    earlier = [entry.use(partial(measure, last["keys"]), device) for _, entry in progress(series[:-1], "Checkpoints")]
    rows, shares = [], []
    for (step, entry), measured in zip(series, [*earlier, last], strict=True):
        labels = {"checkpoint": entry.label, "step": step}
        rows.append(labels | measured["row"])
        shares += [labels | {"frequency": k, "share": share} for k, share in enumerate(measured["shares"], 1)]

    grokked = None
    if trained is not None:
        fitted = (row for row in rows if row["train_accuracy"] >= FITTED)
        first_fit = first_fit or next(({name: row[name] for name in ("step", "test_accuracy")} for row in fitted), None)
        was_late = first_fit is not None and first_fit["test_accuracy"] < UNGENERALISED
        grokked = was_late and rows[-1]["test_accuracy"] > GENERALISED
    facts = {"checkpoints": len(series), "controls": controls, "seed": seed, "settings": recorded}
    return ModularProgress(
        table=pd.DataFrame(rows),
        key_frequencies=last["keys"],
        algorithm=last["algorithm"],
        frequencies=pd.DataFrame(shares),
        first_fit=first_fit,
        grokked=grokked,
        provenance=provenance(**last["facts"], **facts),
    )


def _row(read: PairReadings, trained: Tensor | None, controls: int) -> dict[str, float]:
    row, restriction = {name: measure.value for name, measure in read.found.items()}, read.restriction
    if trained is not None:
        for name, among in (("train", trained), ("test", ~trained)):
            row |= {f"{name}_accuracy": read.intact.accuracy(among), f"{name}_loss": read.intact.loss(among)}
        row["excluded_train_loss"] = restriction.excluded(read.keys).loss(trained)
    if others := restriction.others(read.keys, read.study.draws(controls)):
        means = pd.DataFrame(map(restriction.scores, others)).mean()
        row |= {f"{kind}_control": means[f"{kind}_loss"] for kind in ("restricted", "excluded")}
    return row


def _training_pairs(train: Any, modulus: int) -> Bool[Tensor, "a b"]:
    if isinstance(train, Problems):
        if train.operands is None:
            raise InputError("train= needs problems that know their operands. Give operand_positions= to from_tokens.")
        train = train.operands
    trained = torch.zeros(modulus, modulus, dtype=torch.bool)
    for pair in as_list("train", train):
        operands = as_list("train", pair)
        if len(operands) != 2 or not all(isinstance(value, int) and 0 <= value < modulus for value in operands):
            raise InputError(f"train= holds {str(pair)[:40]}, but takes pairs (a, b) of residues modulo {modulus}.")
        trained[operands[0], operands[1]] = True
    if trained.all() or not trained.any():
        raise InputError("train= must hold some of the pairs, and leave some to test on.")
    return trained


def _step_of(entry: Any) -> int | None:
    """The step, also where the label is just a number, or the name of a file such as "run/epoch_500.pt"."""
    if entry.step is not None:
        return entry.step
    found = re.search(r"(?:^|[/\\]|(?:step|epoch|checkpoint)[-_ ]?)(\d+)(?:\.[a-z]+)?$", entry.label)
    return int(found[1]) if found else None

"""Finding a prompt and a range of operands in which a model can add."""

import warnings
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import pandas as pd
import torch
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.errors import InputError, MechFourierWarning, check_count
from mechfourier.core.result import Result
from mechfourier.core.stats import rate_columns
from mechfourier.data import ADDITION, Task, addition
from mechfourier.plots.evidence import beside_draws
from mechfourier.study import INTACT, Numbers, Study

CAN_ADD = 0.8
_STAGES = {16: 0.6, 48: 0.75, 128: CAN_ADD}  # After so many problems, a setting below this accuracy is given up.
_EQUATION = ("{a} + {b} =",)


class _Setting(NamedTuple):
    templates: tuple[str, ...]
    shots: int
    operands: range

    def task(self, seed: int) -> Task:
        return addition(operands=self.operands, templates=self.templates, seed=0).few_shot(self.shots, seed=seed)

    def columns(self) -> dict[str, Any]:
        prompt = "the paper's five" if self.templates == ADDITION else self.templates[0]
        return {"prompt": prompt, "shots": self.shots, "operands": f"{self.operands[0]} to {self.operands[-1]}"}


# The paper's own task comes first. Then each prompt gets ever narrower ranges, down to 30 values of each operand.
_SETTINGS = (
    _Setting(ADDITION, 0, range(261)),
    *(
        _Setting(templates, shots, operands)
        for templates, shots in ((_EQUATION, 4), (_EQUATION, 8), (ADDITION[3:4], 4))
        for operands in (range(261), range(10, 100), range(10, 50), range(10, 40), range(30))
    ),
)


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class PromptSearch(Result):
    """Each setting that was tried, in order: its `prompt`, `shots` and `operands`, and the model's `accuracy` in it.

    Attributes:
        can_add: Whether the last setting had at least 80% right.
        templates: The prompts of that setting, or the paper's if the model cannot add.
        shots: How many solved examples come before each prompt.
        operands: The values of each operand.
    """

    title = "Where the model can add"
    glossary: ClassVar = {
        "prompt": ("label", "How each problem is written."),
        "shots": ("label", "How many solved examples come before it."),
        "operands": ("label", "The values that each operand takes."),
        "chosen": ("verdict", "Whether this is the first setting with at least 80% right."),
        "problems": ("count", "How many training problems were tried. A setting that is clearly too weak gets fewer."),
        "accuracy": ("share", "The share of whole answers that are right."),
    }

    can_add: bool
    templates: tuple[str, ...]
    shots: int
    operands: range

    def task(self) -> Task:
        """The chosen task, with its examples. Its validation and test problems had no part in the choice."""
        return _Setting(self.templates, self.shots, self.operands).task(self.provenance["seed"])

    def summary(self) -> str:
        name = self.provenance["model"]
        row = self.table.iloc[-1] if self.can_add else self.table.loc[self.table["accuracy"].idxmax()]
        prompt = f"{row.prompt} prompts" if "{" not in row.prompt else repr(row.prompt)
        setting = (
            f"{row.accuracy:.0%} of {row.problems} problems with {prompt}, {row.shots or 'no'} solved examples and "
            f"operands from {row.operands}"
        )
        if self.can_add:
            return f"{name} can add: it gets {setting}. That setting is chosen."
        return (
            f"{name} cannot add: none of {len(self.table)} settings reaches {CAN_ADD:.0%} over 30 values of each "
            f"operand. At best it gets {setting}. The paper's task is kept."
        )

    def figure(self) -> Figure:
        names = [f"{row.operands}, {row.shots}-shot: {row.prompt[:18]}" for row in self.table.itertuples()]
        table = self.table.assign(setting=names)
        figure = beside_draws(
            table, pd.DataFrame(), "setting", "accuracy", label="right", title=self.title, percent=True
        )
        return figure.add_vline(CAN_ADD, line={"dash": "dot", "width": 1}).update_xaxes(range=[-0.02, 1.02])


def find_prompt(model: Any, *, numbers: Numbers = None, seed: int = 0) -> PromptSearch:
    """Find a setting in which a model gets at least 80% of sums right, over at least 30 values of each operand.

    It tries the paper's task first, and then three few-shot prompts, each on the operands 0–260, 10–99, 10–49, 10–39
    and 0–29. It stops at the first setting that succeeds on 128 training problems.

    Args:
        model: A TransformerLens decoder.
        numbers: The number space whose spelling the answers use.
        seed: Fixes the solved examples.
    """
    check_count("seed", seed, 0)
    facts, rows, unfit, chosen = Study(model).provenance(seed=seed), [], [], None
    for setting in _SETTINGS:
        try:
            hits = _hits(Study(model, setting.task(seed).train[: max(_STAGES)], numbers))
        except InputError as error:  # Such as a prompt too long for the model's context.
            unfit.append(error)
            continue
        if len(hits) == max(_STAGES) and hits.mean() >= CAN_ADD:
            chosen = setting
        row = setting.columns() | {"chosen": chosen is not None, "problems": len(hits)}
        rows.append(row | rate_columns("accuracy", hits))
        if chosen is not None:
            break
    if not rows:
        raise unfit[0]
    return PromptSearch(
        table=pd.DataFrame(rows),
        can_add=chosen is not None,
        **(chosen or _SETTINGS[0])._asdict(),
        provenance=facts,
        notes=[f"{len(unfit)} settings could not be tried. {unfit[0]}"] if unfit else [],
    )


def _hits(study: Study) -> Tensor:
    """Which answers are right, for as long as the setting could still succeed."""
    hits = torch.empty(0, dtype=torch.float64)
    for end, least in _STAGES.items():
        with warnings.catch_warnings(action="ignore", category=MechFourierWarning):  # That it cannot add is the result.
            part = study.take(range(len(hits), end)).weigh({}, label="Trying a prompt")
        hits = torch.cat([hits, part.scores[INTACT].hits])
        if hits.mean() < least:
            break
    return hits

"""Outliers and the vertical bars in attention: the tokens that every other token attends to."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.edit import Indices
from mechfourier.core.errors import InputError, check_count
from mechfourier.core.result import Result
from mechfourier.core.verdicts import Contest, check_controls, draw_in_rounds, judged
from mechfourier.outliers.dimensions.trials import Removals, control_means, name_of_all, removal_verdicts
from mechfourier.outliers.dimensions.zeroing import checked_dims, removal_points
from mechfourier.plots import charts
from mechfourier.plots.evidence import beside_draws
from mechfourier.study import Batch, Study

_MEASURES = ["strongest_bar", "on_special"]
_FEWEST_POSITIONS = 4
_ROUNDING = 1e-6


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class AttentionMaps(Result):
    """One layer's heads, "intact", "without" the dimensions, and without one "random" set of as many.

    `strongest_bar` is the most attention that one token receives on average, and `on_special` what special tokens do.

    Attributes:
        patterns: The attention in each of those conditions.
        tokens: The example's tokens.
        draws: Both measures, averaged over heads, without the dimensions ("real") and under every draw of each control.
    """

    title = "Attention with and without the dimensions"
    glossary: ClassVar = {
        "condition": ("label", "The model intact, without the chosen dimensions, or without as many random ones."),
        "strongest_bar": ("share", "The most attention that one token receives, on average."),
        "on_special": ("share", "The attention that special tokens receive."),
    }

    patterns: Float[Tensor, "condition head query key"]
    tokens: list[str]
    draws: pd.DataFrame = field(default_factory=pd.DataFrame)

    @property
    def p_values(self) -> dict[str, float]:
        """How often each control weakens the strongest bars as much."""
        return {} if self.draws.empty else _contest(self.draws).p_values()

    def summary(self) -> str:
        bars = self.overview().set_index("condition")["strongest_bar"]
        opening = (
            f"In layer {self.provenance['layer']} of this one example, a head's most attended token gets "
            f"{bars['intact']:.0%} of the attention, and {bars['without']:.0%} without {self.provenance['dims']}."
        )
        if self.draws.empty:
            return opening
        means = control_means(self.draws, "strongest_bar", "It gets", ".0%")
        tested = pd.DataFrame(judged({"without": _contest(self.draws)}).values())
        return f"{opening} {means}{removal_verdicts(tested, ['removing them'])}"

    def overview(self) -> pd.DataFrame:
        """The mean over heads."""
        return self.table.drop(columns="head").groupby("condition", sort=False, as_index=False).mean()

    def figure(self) -> Figure:
        title = f"Layer {self.provenance['layer']} with and without dimensions {self.provenance['dims']}"
        return charts.attention_maps(self.patterns[:2].numpy(), self.tokens, ["intact", "without"], title=title)

    def figures(self) -> list[Figure]:
        if self.draws.empty:
            return [self.figure()]
        real, draws = self.overview().head(2), self.draws.assign(condition="without")
        label, title = "attention to a head's most attended token", "The strongest bars, beside their controls"
        bars = beside_draws(real, draws, "condition", "strongest_bar", label=label, title=title, percent=True)
        return [self.figure(), bars]


def attention_maps(
    model: Any, example: Any, dims: Indices, *, layer: int | None = None, controls: int | None = None, seed: int = 0
) -> AttentionMaps:
    """Every head of one layer on one text, image or clip, with and without the dimensions.

    Args:
        model: A TransformerLens model with unfolded weights.
        example: One text, image or clip. It must fit in one piece, and have at least 4 tokens.
        dims: The dimensions to remove from every layer, as `zero_dims` does.
        layer: The layer whose heads are shown. By default, the one five sixths of the way up.
        controls: How many draws each control gets: as many random dimensions, and a random push of the same length.
            By default they come in rounds, until the verdict can be given.
        seed: Fixes the controls.
    """
    check_controls(controls)
    study = Study(model, example if hasattr(example, "take") else [example], seed=seed).unscored()
    parts, dims = study.parts, checked_dims(study.parts, dims)
    attending = parts.points(["pattern"])
    layer = attending[max(0, round(len(attending) * 5 / 6) - 1)].layer or 0 if layer is None else layer
    check_count("layer", layer, 0)
    if len(study) != 1:
        raise InputError(f"This shows one short example, but the data makes {len(study)} pieces.")
    removals = Removals(study, dims, removal_points(parts))
    trials = removals.rows(controls, each=False)
    shown = {"intact": [], "without": trials.pop(name_of_all(dims)).condition}
    shown |= {name: trial.condition for name, trial in trials.items()}

    def read(function: Any, conditions: Mapping[Any, Any]) -> dict[Any, Any]:
        return study.total(
            function, sites="pattern", layers=layer, positions="all", under=conditions, label="Attention"
        )

    seen = read(lambda batch: (batch["pattern", layer], _bars(batch), batch.token_ids), shown)
    ids = seen["intact"][2].long().tolist()
    if len(ids) < _FEWEST_POSITIONS:
        raise InputError(f"The example is too short to show a bar: it needs at least {_FEWEST_POSITIONS} tokens.")
    drawn = {("real", 0): seen["without"][1].mean(0)}
    contest = _contest(_draws_table(drawn))

    def draw(_names: list[Any], count: int) -> None:
        kinds = removals.controls(dims, study.draws(count))
        conditions = {(kind, number): own for kind in kinds for number, own in enumerate(kinds[kind])}
        fresh = {name: own for name, own in conditions.items() if name not in drawn}
        drawn.update(read(lambda batch: _bars(batch).mean(0), fresh))
        contest.draws = _contest(_draws_table(drawn)).draws

    draw_in_rounds({"without": contest}, draw, controls)
    by_head = {name: pd.DataFrame(bars.numpy(), columns=_MEASURES) for name, (_, bars, _) in seen.items()}
    return AttentionMaps(
        table=pd.concat(by_head, names=["condition", "head"]).reset_index(),
        patterns=torch.stack([pattern.transpose(0, 1).float() for pattern, _, _ in seen.values()]),
        tokens=[parts.tokenizer.decode([token]) if parts.modality == "text" else "" for token in ids],
        draws=_draws_table(drawn) if len(drawn) > 1 else pd.DataFrame(),
        provenance=study.provenance(dims=dims, layer=layer, controls=controls),
    )


def _bars(batch: Batch) -> Float[Tensor, "head 2"]:
    """Each head's two measures."""
    (pattern,) = batch.values()
    by_key = pattern.mean(0).cpu()[:, batch.positions].double()
    return torch.stack([by_key.amax(1), by_key[:, ~batch.ordinary].sum(1)], dim=1)


def _draws_table(drawn: dict[tuple[str, int], Tensor]) -> pd.DataFrame:
    return pd.DataFrame(
        [(*name, *own.tolist()) for name, own in drawn.items()], columns=["control", "draw", *_MEASURES]
    )


def _contest(draws: pd.DataFrame) -> Contest:
    """The fall of the strongest bars, beside that under each draw."""
    falls = {kind: (-own).tolist() for kind, own in draws.groupby("control")["strongest_bar"]}
    return Contest(falls.pop("real")[0], tolerance=_ROUNDING, draws=falls)

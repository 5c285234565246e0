"""The two halves together: how much of the Fourier features lives in the outlier dimensions."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import pandas as pd
import torch
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.edit import Indices
from mechfourier.core.errors import InputError
from mechfourier.core.result import Result, provenance
from mechfourier.core.stats import ratio_columns
from mechfourier.core.tables import shown
from mechfourier.core.verdicts import FOUND, Contest, draw_in_rounds, judged, listed, verdict_sentences
from mechfourier.data import Problems
from mechfourier.fourier.filters.choice import choose_waves
from mechfourier.fourier.space import NumberSpace, Periods, wave_name
from mechfourier.fourier.wording import removal_sentences
from mechfourier.outliers.dimensions.zeroing import checked_dims, zero_dims
from mechfourier.plots.evidence import beside_draws
from mechfourier.plots.spectra import axis_name
from mechfourier.study import CONTROL_EXAMPLES, INTACT, Numbers, Scores, Study, Trial

_MEASURES = {"share": "share of the wave's directions", "kept": "amplitude kept after zeroing"}


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Overlap(Result):
    """For each `period`: how much of it lies in some dimensions, and what zeroing them does to it.

    `share` is the part of its readout directions' squared length that lies in the dimensions, and `kept` the part of
    its amplitude in the logits that is left without them. The `verdict` says whether less is kept than without as many
    random dimensions, and than under a random push of the same length. `share_verdict` says whether the dimensions
    hold more than random ones, whose mean is `control_share`.

    Attributes:
        scores: A `Sweep`'s table for zeroing the dimensions.
        draws: For each period, every draw after the real dimensions on the same problems.
    """

    title = "Fourier features and outlier dimensions"
    glossary: ClassVar = {
        "share": ("share", "How much of the squared length of the period's readout lies in the dimensions."),
        "control_share": ("share", "How much lies in as many random dimensions."),
        "kept": ("share", "How much of the period's amplitude in the logits is left when the dimensions are zeroed."),
        "control_kept": ("share", "How much is left under the control that comes closest."),
    }

    scores: pd.DataFrame
    draws: pd.DataFrame = field(default_factory=pd.DataFrame)

    def summary(self) -> str:
        means, without = self.table[["share", "control_share", "kept"]].mean(), self.scores.iloc[1]
        waves = self._named(self.table)
        verdicts = {"the loss": without.verdict} | dict(zip(waves["wave"], waves["verdict"], strict=True))
        sentences = [
            f"Dimensions {listed(self.provenance['dims'])} hold {means['share']:.2%} of these waves' directions, and "
            f"random ones {means['control_share']:.2%}. Zeroing them keeps {means['kept']:.0%} of the amplitude.",
            removal_sentences("them", without),
        ]
        if found := [name for name, verdict in verdicts.items() if verdict == FOUND]:
            return " ".join([*sentences, f"Their effect on {listed(found)} beats the controls."])
        return " ".join([*sentences, verdict_sentences({"these dimensions": without.verdict})])

    def overview(self) -> pd.DataFrame:
        measures = ["share", "control_share", "kept", "control", "control_kept", "q_value", "verdict"]
        return shown(self.table, [axis_name(self.table), *measures])

    def figure(self) -> Figure:
        """The amplitude that each period keeps, in front of the random draws."""
        return self._beside_draws("kept")

    def figures(self) -> list[Figure]:
        return [self.figure(), self.share_figure()]

    def share_figure(self) -> Figure:
        """The dimensions' share of each period's directions, in front of the random draws."""
        return self._beside_draws("share").update_xaxes(tickformat=".3~%")

    def _beside_draws(self, value: str) -> Figure:
        draws = self._named(self.draws.dropna(subset=value)) if value in self.draws else pd.DataFrame()
        return beside_draws(
            self._named(self.table), draws, "wave", value, label=_MEASURES[value], title=self.title, percent=True
        )

    def _named(self, table: pd.DataFrame) -> pd.DataFrame:
        return table.assign(wave=[wave_name(self.provenance, period) for period in table["period"]])


def outlier_overlap(
    model: Any,
    problems: Problems,
    dims: Indices,
    *,
    periods: Periods | None = None,
    validation: Problems | None = None,
    numbers: Numbers = None,
    controls: int | None = None,
    control_examples: int | None = CONTROL_EXAMPLES,
    seed: int = 0,
) -> Overlap:
    """Set some dimensions, such as the outliers, against the Fourier features.

    Args:
        model: A TransformerLens decoder.
        problems: What to score.
        dims: The dimensions, which are zeroed as `zero_dims` does.
        periods: The periods, on the bins or between them. By default, those that track the answer.
        validation: Other problems, on which the default periods are chosen. Without them, a part of `problems` is
            set aside for that, and is not scored.
        numbers: The number space, as in `fourier_lens`.
        controls: How many draws each control gets. By default they come in rounds, until the verdict can be given.
        control_examples: The draws are scored on this many evenly spaced problems, at least 64. None uses all.
        seed: Fixes the controls, and which problems are set aside.
    """
    study = Study(model, problems, numbers, seed=seed)
    dims, space = checked_dims(study.parts, dims), NumberSpace(study)
    if len(dims) == study.parts.d_model:
        raise InputError("dims= holds every dimension, so none is left to compare with.")
    choice, zeroing = choose_waves(study, space, periods, None, validation), zero_dims(dims)
    tokens, fit = list(space.spelling.token_ids[: space.size]), space.fit(choice.frequencies)
    waves = {space.period_of(frequency): wave for wave, frequency in enumerate(choice.frequencies)}

    def amplitudes(logits: Tensor, _targets: Tensor) -> Tensor:
        return torch.einsum("pn,wcn->pwc", logits[:, tokens].cpu().double(), fit).norm(dim=-1)

    def kept(name: Any, scores: Scores, intact: Scores) -> dict[str, Tensor]:
        shares = scores["amplitude"] / intact["amplitude"].mean(0)
        return {"kept": shares[:, waves[name]]} if name in waves else {}

    trials: dict[Any, Any] = {"dims": zeroing, **dict.fromkeys(waves, Trial(zeroing, measure="kept", direction="fall"))}
    options: dict[str, Any] = {"controls": controls, "control_examples": control_examples, "label": "Overlap"}
    evidence = choice.study.weigh(trials, observe={"amplitude": amplitudes}, derive=kept, **options)
    before, after = (evidence.scores[name]["amplitude"] for name in (INTACT, "dims"))
    weights = dict(zip(waves, space.coefficient_rows(choice.frequencies).square().sum(1), strict=True))
    shares, share_draws = _shares(study, weights, dims, controls)
    rows = [
        space.wave_columns(frequency) | share | ratio_columns("kept", after[:, wave], before[:, wave])
        for wave, (frequency, share) in enumerate(zip(choice.frequencies, shares, strict=True))
    ]
    scores = evidence.table({"removed": "none"})
    draws = evidence.draws({"period": None}).query("period != 'dims'").to_dict("records")
    return Overlap(
        table=pd.DataFrame(rows).join(scores[2:].reset_index(drop=True).loc[:, "control":]),
        scores=scores[:2].loc[:, ~scores.columns.str.contains("kept")].astype({"removed": str}),
        draws=pd.DataFrame(draws + share_draws),
        provenance=provenance(**evidence.provenance | choice.facts, dims=dims),
        notes=choice.notes + evidence.notes,
    )


def _shares(
    study: Study, weights: dict[float, Tensor], dims: list[int], controls: int | None
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """For each period, the columns for the dimensions' share of its `weights`; and the rows of the draws."""
    rest = sorted(set(range(study.parts.d_model)) - set(dims))
    size = min(len(dims), len(rest))

    def share(period: float, group: list[int]) -> float:
        return float(weights[period][group].sum() / weights[period].sum())

    def draw(periods: list[float], count: int) -> None:
        groups = study.draws(count).subsets("dims", rest, size)
        for period in periods:
            contests[period].draws["dims"] = [share(period, group) for group in groups]

    contests = {period: Contest(share(period, dims)) for period in weights}
    draw_in_rounds(contests, draw, controls)
    rows, draws = [], []
    for period, verdict in zip(contests, judged(contests).values(), strict=True):
        real, drawn = contests[period].real, contests[period].draws.get("dims", [])
        row = {"share": real, "control_share": (1 - real) * size / len(rest)}  # The exact mean, which needs no draws.
        rows.append(row | {f"share_{name}": value for name, value in verdict.items()})
        draws += [{"period": period, "control": "dims", "draw": n, "share": own} for n, own in enumerate(drawn)]
    return rows, draws

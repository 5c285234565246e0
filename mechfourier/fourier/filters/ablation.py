"""The paper's ablation table, with the controls that it lacks."""

import math
from collections.abc import Mapping
from functools import cache, partial
from typing import Any, ClassVar

import pandas as pd
from plotly.graph_objects import Figure

from mechfourier.core.edit import Indices, as_positions
from mechfourier.core.errors import InputError
from mechfourier.core.tables import shown
from mechfourier.core.verdicts import FOUND, verdict_sentences
from mechfourier.data import Problems
from mechfourier.fourier.filters.bands import high_pass, low_pass
from mechfourier.fourier.filters.filter import Filter, Steering
from mechfourier.fourier.space import CUTOFF_PERIOD, NumberSpace
from mechfourier.fourier.wording import removal_sentences
from mechfourier.interventions import MODULES
from mechfourier.study import CONTROL_EXAMPLES, Numbers, Parts, Study, Sweep

LEAKAGE = ("share", "The share of the change to the spectrum that lands on other periods.")
_LABELS = {"removed": "none", "sites": "none"}
_BANDS = {"low": "the long periods", "high": "the short periods"}
_BANDS_ON_A_CIRCLE = {"low": "the low frequencies", "high": "the high frequencies"}
_PLACES = {"both": "both modules", "attn": "attention", "mlp": "the MLPs", "resid": "the residual"}


class Ablation(Sweep):
    """A `Sweep` of filters, whose rows are named by what is `removed` at which `sites`.

    `rank` is the number of directions removed, `norm_removed` the length of the change over that of what was filtered,
    and `leakage` the share of the change that lands on other periods. The controls are as many random directions, as
    many random components, and a random push of the same length.
    """

    title = "Ablation"
    glossary: ClassVar = {
        "removed": ("label", "The band or filter that was removed. Low means long periods, and high short ones."),
        "sites": ("label", "Whose output was filtered: attention's, the MLPs' or both."),
        "rank": ("count", "How many directions were removed."),
        "norm_removed": ("share", "The length of what was removed, over that of the vectors that were filtered."),
        "leakage": LEAKAGE,
    }

    def names(self, table: pd.DataFrame) -> list[str]:
        """What each row's filter removes, in words.

        Args:
            table: Some rows of `table` or of `draws`.
        """
        rows = zip(table["removed"], table["sites"], strict=True)
        bands = _BANDS_ON_A_CIRCLE if self.provenance.get("circular") else _BANDS
        return [f"{bands.get(removed, removed)} in {_PLACES.get(sites, sites)}" for removed, sites in rows]

    def summary(self) -> str:
        rest = self.table.iloc[1:].sort_values("damage", ascending=False)
        verdicts = dict(zip(self.names(rest), rest["verdict"], strict=True))
        leading = int((rest["verdict"] == FOUND).argmax())
        return f"{removal_sentences(list(verdicts)[leading], rest.iloc[leading])} {verdict_sentences(verdicts)}"

    def overview(self) -> pd.DataFrame:
        first = ["removed", "sites", "rank", "norm_removed", "leakage", "accuracy", "loss"]
        return shown(self.table, [*first, "control", "control_accuracy", "q_value", "verdict"])

    def figure(self) -> Figure:
        """Each condition's accuracy, in front of its controls' draws."""
        title = f"Accuracy without some components (intact: {self.table['accuracy'].iloc[0]:.1%})"
        return self.beside_draws("accuracy", title=title)

    def figures(self) -> list[Figure]:
        return [self.figure(), self.loss_figure()]

    def loss_figure(self) -> Figure:
        """The rise in loss, by which conditions and draws are ranked."""
        return self.beside_draws("damage", title="Rise in loss without some components")


def ablate(
    model: Any,
    problems: Problems,
    *,
    filters: Mapping[str, Filter] | None = None,
    layers: Indices | None = None,
    positions: str | Indices = "last",
    cutoff_period: float = CUTOFF_PERIOD,
    convention: str = "exact",
    numbers: Numbers = None,
    controls: int | None = None,
    control_examples: int | None = CONTROL_EXAMPLES,
    seed: int = 0,
) -> Ablation:
    """Score the intact model, then without the low and the high band at attention, MLP and both.

    Args:
        model: A TransformerLens decoder.
        problems: What to score.
        filters: Your own named filters, in place of the paper's six.
        layers: The layers that the paper's filters act in. By default, all.
        positions: The tokens that the paper's filters act on, as in `low_pass`.
        cutoff_period: Where the paper's two bands meet.
        convention: "exact" or "paper", for the paper's filters.
        numbers: The number space of the score, and of every filter that has none of its own.
        controls: How many draws each control gets. By default they come in rounds, until the verdict can be given.
        control_examples: The draws are scored on this many evenly spaced problems, at least 64. None uses all.
        seed: Fixes the controls.
    """
    study = Study(model, problems, numbers, seed=seed)
    named = _named_filters(study.parts, filters, layers, positions, cutoff_period, convention)
    conditions = {(name, "both" if set(own.sites) == set(MODULES) else "+".join(own.sites)): own for name, own in named}
    shared = cache(partial(NumberSpace, study))
    spaces = [shared(own.convention) if own.numbers is None else own._space(study) for own in conditions.values()]
    conditions = {name: own._within(space) for (name, own), space in zip(conditions.items(), spaces, strict=True)}
    evidence = study.weigh(
        conditions, controls=controls, control_examples=control_examples, sizes=True, label="Ablation"
    )
    ranks, leakages = zip(*map(Filter._rank_and_leakage, conditions.values(), spaces), strict=True)
    squares = [evidence.scores[name]["squares"].sum(0) for name in conditions]
    notes = [note for space in spaces for note in space.notes]
    if filters is None and spaces[0].spelling.ids:
        notes.append(f"The low band is the frequencies up to {spaces[0].band('low', cutoff_period)[-1]}.")
    facts = spaces[-1].facts() | {"cutoff_period": cutoff_period, "filters": list(map(repr, conditions.values()))}
    return Ablation.of(evidence, _LABELS, notes=notes, **facts).assign(
        rank=[0, *ranks],
        norm_removed=[0, *(math.sqrt(lost / met) if met else math.nan for lost, met in squares)],
        leakage=[math.nan, *leakages],
    )


def _named_filters(
    parts: Parts,
    filters: Mapping[str, Filter] | None,
    layers: Indices | None,
    positions: str | Indices,
    cutoff: float,
    convention: str,
) -> list[tuple[str, Filter]]:
    if filters is None:
        places = (MODULES, *MODULES) if "mlp" in parts.writers() else parts.writers()
        return [
            (band, make(sites=at, layers=layers, positions=positions, cutoff_period=cutoff, convention=convention))
            for band, make in (("low", high_pass), ("high", low_pass))
            for at in places
        ]
    if layers is not None or (as_positions(positions), cutoff, convention) != ("last", CUTOFF_PERIOD, "exact"):
        raise InputError(
            "layers, positions, cutoff_period, convention describe the paper's filters. "
            "With filters=, give them to each filter."
        )
    named = list(filters.items()) if isinstance(filters, Mapping) else []
    if not named or any(not isinstance(each, Filter) or isinstance(each, Steering) for _, each in named):
        raise InputError("filters= must map names to filters, such as {'parity': mf.remove_periods(2)}.")
    return named

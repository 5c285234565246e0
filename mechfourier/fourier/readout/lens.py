"""The Fourier logit lens: every layer's attention, MLP and residual, as spectra over the numbers."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pandas as pd
import torch
from jaxtyping import Complex, Float
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.edit import Point
from mechfourier.core.errors import InputError, check_choice
from mechfourier.core.result import Result
from mechfourier.core.stats import rate_columns
from mechfourier.data import Problems
from mechfourier.fourier.modular.measures import KEY_SHARE
from mechfourier.fourier.readout.selection import one_token_answers, read_and_judge
from mechfourier.fourier.space import NumberSpace, wrapped
from mechfourier.fourier.spectra import Spectra, power_sentence, readout_fields, sums_with_answers
from mechfourier.fourier.transform import transform
from mechfourier.interventions import MODULES
from mechfourier.plots import charts, spectra
from mechfourier.study import Batch, Numbers, Parts, Study, Tally

_TOLERANCES = {"exact": 0, "within_2": 2, "within_10": 10}


class LayerAccuracy(Result):
    """How near the top number of each layer's residual comes to the answer: `exact`, `within_2` and `within_10`."""

    title = "Accuracy by layer"

    def summary(self) -> str:
        """Only what beats the best constant guess counts: of digits, any guess is within 10."""
        reached, missed = [], []
        for name in reversed(_TOLERANCES):
            guess = self.provenance.get("constant_guess", {}).get(name, 0)
            layers = self.table["layer"][(self.table[name] >= 0.5) & (self.table[f"{name}_low"] > guess)]
            if len(layers):
                reached.append(f"{name.replace('_', ' ')} from layer {layers.min()}")
            elif guess != 1:
                missed.append(name.replace("_", " "))
        sentences = [f"Half the answers are {', '.join(reached)}."] if reached else []
        if missed:
            sentences.append(
                f"In no layer are half of them, and more than for a constant guess, {' or '.join(missed)}."
            )
        return " ".join(sentences) or "Every answer is the same, so no layer can be told from a constant guess."

    def overview(self) -> pd.DataFrame:
        return self.table[["layer", *_TOLERANCES]]

    def figure(self) -> Figure:
        names = {name: name.replace("_", " ") for name in _TOLERANCES}
        return charts.lines(self.table, "layer", names, "accuracy", percent=True, title=self.title)


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class FourierLens(Spectra):
    """Spectra by `site` and `layer`.

    In `table`, `magnitude` is a component's mean amplitude and `excess` sets it against the readout's own spectrum.
    `constant` is the amplitude that all prompts share and `varying` the rest. `tracking`, from 0 to 1, is how well
    the varying part follows a wave that moves with the answer, and `crest_offset` how far beyond the answer that wave
    crests.

    Attributes:
        accuracy: The share of answers that are the top token of the whole vocabulary, on up to 512 of the problems,
            evenly spaced. `evaluate` scores them all.
        by_layer: The accuracy of each layer's residual, among the numbers.
        problems: Which of the given problems were read.
        coefficients: Each problem's `cos - i·sin`, if they were kept. Sites are in the order attn, mlp, resid.
    """

    title = "Fourier lens"
    keys = ("site", "layer")

    accuracy: float
    by_layer: LayerAccuracy
    problems: Tensor
    coefficients: Complex[Tensor, "problem site layer component"] | None = None

    def summary(self) -> str:
        judged = self.provenance["judged"]
        sample = f"a sample of {judged} of the " if judged < len(self.problems) else ""
        opening = f"The model gets {self.accuracy:.1%} of {sample}{len(self.problems):,} problems right."
        if not self.by_frequency:
            return f"{opening} {self._peak_sentence()}"
        power = power_sentence(self._last_residual(), "the last residual's")
        return f"{opening} {power} {self._peak_sentence()}"

    def overview(self) -> pd.DataFrame:
        """Each peak where it is strongest. Over residues, the last residual's frequencies with over 1% of its power."""
        if not self.by_frequency:
            return super().overview()
        strong = self._last_residual().query(f"share > {KEY_SHARE}").sort_values("share", ascending=False)
        return strong.drop(columns=["component", "period"])

    def _last_residual(self) -> pd.DataFrame:
        return self.table.tail(self.power.shape[1])

    def figure(self, *, value: str | None = None) -> Figure:
        """Layers by frequency, with the peaks ringed.

        Args:
            value: What the colours show: "excess", "magnitude", "constant", "varying" or "tracking". By default it is
                the excess, or over residues the magnitude.
        """
        if value is None:
            value = "magnitude" if self.by_frequency else "excess"
        check_choice("value", value, ("excess", "magnitude", "constant", "varying", "tracking"))
        name, axis = self.provenance["model"], spectra.axis_name(self.table)
        title = f"What each layer of {name} writes about the numbers, by {axis}"
        return spectra.spectrum_map(self.table, self.peaks(), value=value, title=title)

    def figures(self) -> list[Figure]:
        return [self.figure(), self.layer_figure()]

    def layer_figure(self) -> Figure:
        """One layer's three spectra as lines, with a slider over the layers."""
        return spectra.spectrum_lines(self.table, self.peaks(), panel="site", slider="layer", title=self.title)


def fourier_lens(
    model: Any,
    problems: Problems,
    *,
    convention: str = "exact",
    numbers: Numbers = None,
    keep_coefficients: bool = False,
) -> FourierLens:
    """Read attention, MLP and residual of every layer at the last position, in Fourier space over the numbers.

    Args:
        model: A TransformerLens decoder.
        problems: The problems to read. Those whose answer is several tokens are left out, with a note.
        convention: "exact" reads through the model's own final norm, on an orthonormal basis. "paper" uses the raw
            unembedding and the basis of Zhou et al.
        numbers: The number space: a count, a range or a list of tokens. By default, the tokenizer's longest run of
            numbers from 0.
        keep_coefficients: Keep every problem's complex coefficients.
    """
    study = Study(model, problems, numbers)
    space, points = NumberSpace(study, convention, edited=True), stream_points(study.parts)
    study, notes = one_token_answers(study)
    answers = torch.tensor(study.answers)

    def work(batch: Batch) -> Tally:
        logits = stream_logits(space, batch)
        coefficients = transform(logits[..., : space.size], convention)
        sums = sums_with_answers(
            coefficients.flatten(1, 2), partial(_written, space, batch), answers[batch.rows], space
        )
        kept = {"coefficients": coefficients} if keep_coefficients else {}
        return Tally(sums, rows={"guess": logits[:, -1].argmax(-1).int(), **kept})

    total, accuracy, judged, warnings = read_and_judge(study, work, sites=[Point("embed"), *points], label="Lens")
    facts = {"judged": judged, "outside": len(study) - total.sums["inside"], "first_prompt": study.prompts[0]}
    made = study.provenance(**space.facts(), **facts, place=problems.digit)
    return FourierLens(
        **readout_fields(pd.DataFrame(points), total.sums, space),
        accuracy=accuracy,
        by_layer=_by_layer(space, total.rows["guess"], answers, made),
        problems=torch.tensor(study.examples),
        coefficients=total.rows.get("coefficients"),
        provenance=made,
        notes=space.notes + notes + warnings,
    )


def digit_lens(model: Any, problems: Problems, *, place: int = 0, keep_coefficients: bool = False) -> FourierLens:
    """The lens over the digits 0 to 9, for a model that writes digit by digit, just before it writes one.

    Args:
        model: A TransformerLens decoder.
        problems: The problems to read. Those whose answer is too short to have the digit are left out, with a note.
        place: The digit to read: 0 is the units, 1 the tens, and so on. The model is given the right digits before it.
        keep_coefficients: Keep every problem's complex coefficients.
    """
    study = Study(model, problems)
    if not study.parts.has_tokenizer:
        raise InputError(f"{study.parts.name} has no tokenizer, so its answers have no digits. Use mf.fourier_lens.")
    digits = [str(digit) for digit in range(10)]
    lens = fourier_lens(model, problems.at_digit(place), numbers=digits, keep_coefficients=keep_coefficients)
    kept = [row for row, answer in enumerate(study.answers) if len(str(abs(answer))) > place]
    if len(kept) == len(problems):
        return lens
    note = f"{len(problems) - len(kept):,} answers are too short to have this digit."
    return replace(lens, problems=torch.tensor(kept), notes=[*lens.notes, note])


def stream_points(parts: Parts) -> tuple[Point, ...]:
    """What each layer's modules write, and its residual."""
    return parts.points((*parts.writers(), "resid"))


def stream_logits(space: NumberSpace, batch: Batch) -> Float[Tensor, "row site layer number"]:
    """Modules share the final residual's scale, so that they sum to the logits. Each residual has its own."""
    residuals = batch.stacked("resid")[:, None]
    return torch.cat([space.project(_writes(space, batch)), space.residual_logits(residuals)], 1)


def _writes(space: NumberSpace, batch: Batch) -> Float[Tensor, "row module layer width"]:
    points = list(batch)
    modules = [batch.stacked(site) for site in MODULES if (site, 0) in points]
    carried = modules[0].new_tensor([[space.carried(point)] for point in points if point.site == "attn"])
    return torch.stack(modules, 1) * carried / space.scale(batch[points[-1]])[:, None, None]


def _written(space: NumberSpace, batch: Batch) -> Float[Tensor, "row spectrum width"]:
    """What the layers wrote. The embedding is left out, since tied to the readout it would pass untrained."""
    residuals = batch.stacked("resid")
    carried = residuals.new_tensor([[space.carried(Point("embed"), layer)] for layer in range(residuals.shape[1])])
    since_embedding = (residuals - batch["embed"][:, None].to(residuals) * carried) / space.scale(residuals)
    return torch.cat([_writes(space, batch).flatten(1, 2), since_embedding], 1)


def _by_layer(space: NumberSpace, guesses: Tensor, answers: Tensor, made: dict[str, Any]) -> LayerAccuracy:
    size = len(space.spelling.values)
    inside = (answers >= space.start) & (answers < space.start + size)
    places = answers[inside] - space.start

    def distance(first: Tensor, second: Tensor) -> Tensor:
        return (wrapped(first - second, size) if space.spelling.circular else first - second).abs()

    rows = []
    for layer, guessed in enumerate(guesses[inside].T):
        row: dict[str, float] = {"layer": layer}
        for name, most in _TOLERANCES.items():
            row |= rate_columns(name, distance(guessed, places) <= most)
        rows.append(row)
    seen, counts = places.unique(return_counts=True)
    gaps = distance(torch.arange(size)[:, None], seen)
    constant = {
        name: float(((gaps <= most) * counts).sum(1).max() / counts.sum()) for name, most in _TOLERANCES.items()
    }
    notes = [] if inside.all() else [f"{int((~inside).sum()):,} answers lie outside the number space and are left out."]
    return LayerAccuracy(table=pd.DataFrame(rows), provenance=made | {"constant_guess": constant}, notes=notes)

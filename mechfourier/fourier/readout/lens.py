"""The Fourier logit lens: every layer's attention, MLP and residual, as spectra over the numbers."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from jaxtyping import Complex, Float
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.edit import STREAM_SITES, Point
from mechfourier.core.errors import InputError, check_choice, check_count
from mechfourier.core.result import Result, provenance
from mechfourier.core.stats import rate_columns
from mechfourier.data.problems import Problems
from mechfourier.data.spelling import Numbers
from mechfourier.engine.answers import competence_notes, read_number, spelling_notes
from mechfourier.engine.batch import Reading
from mechfourier.engine.legacy import over_prompts, prepare
from mechfourier.engine.prompts import PromptBatch
from mechfourier.engine.tally import Tally
from mechfourier.fourier.readout.selection import Selection, one_token_answers, readout_notes
from mechfourier.fourier.space import NumberSpace
from mechfourier.fourier.spectra import Spectra, readout_fields, sums_of, tracking_sums
from mechfourier.fourier.transform import transform
from mechfourier.models.backends import Backend, backend_of
from mechfourier.models.record import model_facts
from mechfourier.plots import charts, spectra

_TOLERANCES = {"exact": 0, "within_2": 2, "within_10": 10}


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class LayerAccuracy(Result):
    """How near the top number of each layer's residual comes to the answer: `exact`, `within_2` and `within_10`."""

    title = "Accuracy by layer"

    def summary(self) -> str:
        firsts = {name: self.table["layer"][self.table[name] >= 0.5].min() for name in reversed(_TOLERANCES)}
        reached = [f"{name.replace('_', ' ')} from layer {layer}" for name, layer in firsts.items() if pd.notna(layer)]
        return f"Half the answers are {', '.join(reached)}." if reached else "No layer gets half the answers within 10."

    def overview(self) -> pd.DataFrame:
        return self.table[["layer", *_TOLERANCES]]

    def figure(self) -> Figure:
        table = charts.series(self.table, {name: name.replace("_", " ") for name in _TOLERANCES}, "accuracy")
        return charts.chart("line", table, "layer", "accuracy", color="series", percent=True, title=self.title)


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
        judged = self.provenance.get("judged", len(self.problems))
        sample = f" of a sample of {judged}" * (judged < len(self.problems))
        return f"{len(self.problems):,} problems, {self.accuracy:.1%}{sample} answered rightly. {self._peak_sentence()}"

    def figure(self, *, value: str = "excess") -> Figure:
        """Layers by frequency, coloured by "excess", "magnitude", "varying" or "tracking", with the peaks ringed."""
        check_choice("value", value, ("excess", "magnitude", "constant", "varying", "tracking"))
        title = f"What each layer of {self.provenance['model']} writes about the numbers, by period"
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
        problems: Those whose answer is several tokens are left out, with a note.
        convention: "exact" reads through the model's own final norm on an orthonormal basis; "paper" follows Zhou et
            al. to the letter.
        numbers: A count, a range or a list of tokens. By default, the tokenizer's longest run of numbers from 0.
        keep_coefficients: Keep every problem's complex coefficients.
    """
    backend = backend_of(model)
    space = NumberSpace(backend, numbers, convention)
    return _lens(backend, space, one_token_answers(backend, problems, numbers), keep_coefficients)


def digit_lens(model: Any, problems: Problems, *, place: int = 0, keep_coefficients: bool = False) -> FourierLens:
    """The lens over the digits 0 to 9, for a model that writes digit by digit, just before it writes one.

    `place` counts from the units (0) to the left. The digits before it are the right ones, given to the model.
    """
    check_count("place", place, 0)
    backend = backend_of(model)
    space = NumberSpace(backend, [str(digit) for digit in range(10)])
    found, digit_of = prepare(backend, problems), {token: n for n, token in enumerate(space.spelling.token_ids)}
    kept = [row for row, answer in enumerate(problems.answers) if len(str(abs(answer))) > place]
    if not kept:
        raise InputError(f"No answer has a digit in place {place}.")
    for row in kept:
        digits = str(abs(problems.answers[row]))
        if [digit_of.get(token) for token in found.answer_ids[row][-len(digits) :]] != [int(digit) for digit in digits]:
            raise InputError(f"This tokenizer does not write {digits} digit by digit. Use mf.fourier_lens.")
    prompts = [found.rows[row] + found.answer_ids[row][: -1 - place] for row in kept]
    ids = [found.answer_ids[row][-1 - place] for row in kept]
    notes = [f"{len(problems) - len(kept):,} answers are too short to have this digit."] * (len(kept) < len(problems))
    values, example = torch.tensor([digit_of[token] for token in ids]), backend.tokenizer.decode(prompts[0])
    selection = Selection(prompts, torch.tensor(ids), values, kept, example, readout_notes(backend) + notes)
    return _lens(backend, space, selection, keep_coefficients, place=place)


def stream_logits(
    space: NumberSpace, reading: Reading, points: tuple[Point, ...]
) -> Float[Tensor, "row site layer number"]:
    """Modules share the final residual's scale, so that they sum to the logits. Each residual has its own."""
    states = reading.stacked(points).unflatten(1, (len(STREAM_SITES), -1))
    writes = space.project(states[:, :2] / space.scale(states[:, 2:, -1:]))
    return torch.cat([writes, space.residual_logits(states[:, 2:])], dim=1)


def _lens(
    backend: Backend, space: NumberSpace, chosen: Selection, keep_coefficients: bool, **facts: Any
) -> FourierLens:
    points = backend.points(STREAM_SITES)

    def values(tokens: Tensor) -> Tensor:
        return torch.tensor([read_number(backend.tokenizer.decode([token]), space.spelling) for token in tokens])

    def work(batch: PromptBatch) -> Tally:
        reading, top = chosen.read(batch, points)
        logits = stream_logits(space, reading, points)
        coefficients = transform(logits[..., : space.size], space.convention)
        flat = coefficients.flatten(1, 2)
        rows = {"top": top, "guess": logits[:, 2].argmax(-1).int()}
        sums = sums_of(flat) | tracking_sums(flat, chosen.answers[batch.rows], space)
        return Tally(sums, rows=rows | ({"coefficients": coefficients} if keep_coefficients else {}))

    total = over_prompts(backend, chosen.prompts, work, "Fourier lens", origin=chosen.origin)
    correct = chosen.correct(total.rows["top"])
    respelled = (values(total.rows["top"][chosen.judged]) == chosen.answers[chosen.judged]) & ~correct
    notes = chosen.notes + space.notes + competence_notes(backend, correct) + spelling_notes(respelled)
    made = provenance(
        **model_facts(backend),
        **space.facts(),
        examples=len(chosen.prompts),
        judged=len(correct),
        first_prompt=chosen.example,
        **facts,
    )
    return FourierLens(
        **readout_fields(pd.DataFrame(points), total.sums, space),
        accuracy=int(correct.sum()) / len(correct),
        by_layer=_by_layer(space, total.rows["guess"], chosen.answers, made),
        problems=torch.tensor(chosen.origin),
        coefficients=total.rows.get("coefficients"),
        provenance=made,
        notes=notes,
    )


def _by_layer(space: NumberSpace, guesses: Tensor, answers: Tensor, made: dict[str, Any]) -> LayerAccuracy:
    inside = (answers >= space.start) & (answers < space.spelling.values.stop)
    misses = (guesses[inside] + space.start - answers[inside, None]).abs().T
    rows = [
        {"layer": layer}
        | {k: v for name, most in _TOLERANCES.items() for k, v in rate_columns(name, miss <= most).items()}
        for layer, miss in enumerate(misses)
    ]
    outside = int((~inside).sum())
    notes = [f"{outside:,} answers lie outside the number space and are left out."] * bool(outside)
    return LayerAccuracy(table=pd.DataFrame(rows), provenance=made, notes=notes)

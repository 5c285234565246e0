"""How a small model does modular arithmetic: its key frequencies, and whether it is a pizza or a clock."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import pandas as pd
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.edit import Indices
from mechfourier.core.errors import check_count, warn
from mechfourier.core.result import Result
from mechfourier.core.verdicts import (
    Contest,
    check_controls,
    draw_in_rounds,
    judged,
    listed,
    untested,
    verdict_sentences,
)
from mechfourier.data import Problems
from mechfourier.fourier.modular import measures
from mechfourier.fourier.modular.pairs import Operation, pairs_for
from mechfourier.fourier.modular.readings import Measure, PairReadings
from mechfourier.fourier.modular.restriction import as_frequencies
from mechfourier.plots import modular as plots
from mechfourier.study import COMPETENT

TUNED_SHARE = 0.85
"""A neuron is tuned to a frequency that explains more than this share of its variance."""


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class ModularAnalysis(Result):
    """One row for each `measure`, with its `value`. One that does not apply has NaN, and a `note` that says why.

    The restricted and excluded scores stand beside their `control_value`, the mean for as many other frequencies.

    Attributes:
        key_frequencies: Those with over 1% of the logits' power along the answer axis, the strongest first.
        embedding_frequencies: Those with over 1% of the embedding's power. The model need not use them all.
        algorithm: "pizza", "clock" or "neither". It is None if a measure does not apply, or the model cannot add.
        frequencies: For each `frequency`, its share of the logits and of the embedding, and its tuned `neurons`.
        neurons: For each `layer` and `neuron`, its best `frequency` and the `share` of its variance in that.
        draws: Each random set of frequencies, with its restricted and excluded scores.
        right_logits: The right answer's logit for each pair, `[a, b]`.
        embedding: The residues' embeddings.
    """

    title = "Modular arithmetic"
    glossary: ClassVar = {
        "measure": ("label", "Restricted keeps only the key frequencies in the logits, and excluded removes them."),
        "value": ("number", "The measure over all pairs. Only the gradients' logits are sampled."),
        "control_value": ("number", "Its mean for as many other frequencies, drawn at random."),
        "note": ("label", "Why a measure does not apply."),
    }

    key_frequencies: list[int]
    embedding_frequencies: list[int]
    algorithm: str | None
    frequencies: pd.DataFrame
    neurons: pd.DataFrame
    draws: pd.DataFrame
    right_logits: Float[Tensor, "a b"]
    embedding: Float[Tensor, "number d_model"]

    @property
    def measures(self) -> dict[str, float]:
        """Each measure's value by its name."""
        return dict(zip(self.table["measure"], self.table["value"], strict=True))

    def summary(self) -> str:
        facts, found = self.provenance, self.measures
        opening = f"On {facts['operation']} modulo {facts['modulus']}, read as {facts['prompt']}, it"
        if found["accuracy"] < COMPETENT:
            return f"{opening} is right on only {found['accuracy']:.1%} of the pairs, so there is no mechanism to name."
        sentences = [f"{opening} is right on {found['accuracy']:.1%} of the pairs.", self._frequency_sentence()]
        if len(self.draws):
            verdicts = self.table.set_index("measure")["verdict"]
            findings = {"keeping them": verdicts["restricted_loss"], "removing them": verdicts["excluded_loss"]}
            sentences.append(verdict_sentences(findings, beats="as many other frequencies"))
        if self.algorithm is not None:
            name = "neither a pizza nor a clock" if self.algorithm == "neither" else f"a {self.algorithm}"
            sentences.append(
                f"It is {name}: gradient symmetricity {found['gradient_symmetricity']:.3f}, distance irrelevance "
                f"{found['distance_irrelevance']:.3f}, circularity {found['circularity']:.3f}."
            )
        return " ".join(sentences)

    def _frequency_sentence(self) -> str:
        found, keys = self.measures, self.key_frequencies
        if not keys:
            return "It has no key frequency."
        named = listed(keys)
        if others := [frequency for frequency in self.embedding_frequencies if frequency not in keys]:
            named += f" (the embedding also has {listed(others)})"
        return (
            f"{'Given' if self.provenance['given_frequencies'] else 'Key'} frequencies: {named}. With only these in "
            f"the logits {found['restricted_accuracy']:.1%} are right, and without them "
            f"{found['excluded_accuracy']:.1%}."
        )

    def figure(self) -> Figure:
        title = f"{self.provenance['model']}: power by frequency, modulo {self.provenance['modulus']}"
        return plots.frequency_bars(self.frequencies, measures.KEY_SHARE, title=title)

    def figures(self) -> list[Figure]:
        """The power by frequency, the embedding's circles, the right answer's logit, and the neurons."""
        figures, name = [self.figure()], self.provenance["model"]
        if self.key_frequencies:
            shares = self.frequencies.set_index("frequency")["embedding"]
            circles = {
                f"frequency {k}: {shares[k]:.0%} of its power": measures.circle(self.embedding, k).numpy()
                for k in self.key_frequencies[:6]
            }
            figures.append(plots.circles(circles, title=f"{name}: the embedding on each key frequency's plane"))
        grid, axes = self.right_logits, ("a", "b")
        if not math.isnan(self.measures["distance_irrelevance"]):
            grid, axes = measures.by_sum_and_difference(grid), ("a + b", "a − b")
        figures.append(plots.logit_map(grid.numpy(), axes, title=f"{name}: the right answer's logit"))
        if len(alive := self.neurons.dropna()):
            title = f"{name}: each neuron's best frequency, and how many are tuned to it"
            figures.append(plots.neuron_tuning(alive, TUNED_SHARE, title=title))
        return figures


def modular_problems(
    model: Any,
    modulus: int,
    *,
    operation: Operation = "addition",
    equals: int | bool | None = None,
    sign: int | None = None,
) -> Problems:
    """Every pair of residues as problems for this model, to give to the lens, the filters or `mf.evaluate`.

    Args:
        model: A TransformerLens model without a tokenizer, whose tokens 0 to `modulus` − 1 are the residues.
        modulus: The p of (a + b) mod p, at most 400.
        operation: "addition", "subtraction", "multiplication", or a function of two whole numbers. Its result is taken
            modulo p, and None leaves the pair out.
        equals: The id of the "=" token that follows the operands, or False for none. By default it is p, if the model
            has such a token and room for it and no `sign` is given.
        sign: The id of a token that stands between the operands.
    """
    return pairs_for(model, modulus, operation, equals, sign).problems()


def modular_analysis(
    model: Any,
    modulus: int,
    *,
    operation: Operation = "addition",
    equals: int | bool | None = None,
    sign: int | None = None,
    frequencies: Indices | None = None,
    controls: int | None = None,
    gradient_logits: int | None = 16,
    seed: int = 0,
) -> ModularAnalysis:
    """Run every pair of residues, and measure how the model computes with them, under any active `patched` block.

    Args:
        model: A TransformerLens model without a tokenizer, whose tokens 0 to `modulus` − 1 are the residues.
        modulus: The p of (a + b) mod p, at most 400.
        operation: "addition", "subtraction", "multiplication", or a function of two whole numbers. Its result is taken
            modulo p, and None leaves the pair out. Only addition has every measure.
        equals: The id of the "=" token that follows the operands, or False for none. By default it is p, if the model
            has such a token and room for it and no `sign` is given.
        sign: The id of a token that stands between the operands.
        frequencies: Take these as the key frequencies, in place of finding them.
        controls: How many random sets of other frequencies are restricted to and excluded too. By default they come
            in rounds.
        gradient_logits: How many of each pair's logits are sampled for the gradient symmetricity. None takes all.
        seed: Fixes those logits and the controls.
    """
    pairs, given = pairs_for(model, modulus, operation, equals, sign), as_frequencies(frequencies, modulus)
    check_controls(controls)
    if gradient_logits is not None:
        check_count("gradient_logits", gradient_logits)
    read = PairReadings(model, pairs, given, gradient_logits or modulus, seed, neurons=True)
    keys, intact, in_embedding = read.keys, read.intact, measures.frequency_shares(read.embedding.T)
    neurons, (drawn, verdicts) = _neuron_table(read.neurons), _against_other_frequencies(read, controls)
    rows = [
        {"measure": name, **measure._asdict(), "control_value": drawn[name].mean() if name in drawn else math.nan}
        | verdicts.get(name, untested())
        for name, measure in (read.found | {"tuned_neurons": _tuned_neurons(neurons, keys)}).items()
    ]
    every, tuned = range(1, modulus // 2 + 1), neurons["frequency"][neurons["share"] > TUNED_SHARE]
    by_frequency = {"frequency": every, "key": [k in keys for k in every], "logits": read.shares}
    by_frequency |= {"embedding": in_embedding, "neurons": [int((tuned == k).sum()) for k in every]}
    options = {"controls": controls, "gradient_logits": gradient_logits, "given_frequencies": given}
    return ModularAnalysis(
        table=pd.DataFrame(rows),
        key_frequencies=keys,
        embedding_frequencies=measures.key_frequencies(in_embedding),
        algorithm=read.algorithm,
        frequencies=pd.DataFrame(by_frequency),
        neurons=neurons,
        draws=drawn,
        right_logits=read.right_logits.where(intact.defined, math.nan),
        embedding=read.embedding.float(),
        provenance=read.study.provenance(**pairs.facts(), examples=int(intact.defined.sum()), **options),
        notes=read.notes() or _spread_notes(keys, modulus, found=given is None),
    )


def _against_other_frequencies(read: PairReadings, controls: int | None) -> tuple[pd.DataFrame, dict[Any, Any]]:
    """The draws, and the verdicts on keeping and on removing the key frequencies."""
    signs, drawn = {"restricted_loss": -1, "excluded_loss": 1}, list[dict[str, Any]]()
    contests = {name: Contest(sign * read.found[name].value) for name, sign in signs.items()}

    def draw(names: list[Any], count: int) -> None:
        for others in read.restriction.others(read.keys, read.study.draws(count))[len(drawn) :]:
            drawn.append({"frequencies": others, **read.restriction.scores(others)})
        for name in names:
            contests[name].draws["frequencies"] = [signs[name] * own[name] for own in drawn]

    draw_in_rounds(contests, draw, controls)
    return pd.DataFrame(drawn), judged(contests)


def _neuron_table(shares: list[Tensor]) -> pd.DataFrame:
    """A neuron that never varies has no frequency and no share."""
    rows = [
        (layer, neuron, math.nan if own.isnan().any() else int(own.argmax()) + 1, float(own.max()))
        for layer, in_layer in enumerate(shares)
        for neuron, own in enumerate(in_layer)
    ]
    return pd.DataFrame(rows, columns=["layer", "neuron", "frequency", "share"])


def _tuned_neurons(neurons: pd.DataFrame, keys: list[int]) -> Measure:
    if not len(alive := neurons.dropna()):
        return Measure(note="Does not apply: it has no neuron that varies.")
    return Measure(float(((alive["share"] > TUNED_SHARE) & alive["frequency"].isin(keys)).mean()))


def _spread_notes(keys: list[int], modulus: int, *, found: bool) -> list[str]:
    if not found or 2 * len(keys) <= modulus // 2:
        return []
    return [
        warn(
            f"{len(keys)} of the {modulus // 2} frequencies pass 1% of the power, so none stands out, and keeping or "
            "removing them shows nothing. That is so for a model that memorises, and for an operation such as "
            "multiplication, whose waves are not over the residues in their usual order."
        )
    ]

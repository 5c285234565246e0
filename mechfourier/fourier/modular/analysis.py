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
from mechfourier.core.result import Result, provenance
from mechfourier.core.stats import p_value
from mechfourier.data.problems import Problems
from mechfourier.engine.answers import COMPETENT, competence_notes
from mechfourier.evaluation.verdicts import verdict
from mechfourier.fourier.modular import measures
from mechfourier.fourier.modular.algorithms import Measure, algorithm_measures, name_algorithm, right_logits
from mechfourier.fourier.modular.pairs import Operation, pairs_for
from mechfourier.fourier.modular.readings import read_pairs
from mechfourier.fourier.modular.restriction import Restriction, as_frequencies, random_frequencies
from mechfourier.interventions.controls import DRAWS, Draws
from mechfourier.models.backends import backend_of
from mechfourier.models.record import model_facts
from mechfourier.plots import modular as plots

TUNED_SHARE = 0.85
"""A neuron is tuned to a frequency that explains more than this share of its variance."""


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class ModularAnalysis(Result):
    """One row for each `measure`, with its `value`. One that does not apply has NaN, and a `note` that says why.

    The restricted and excluded scores stand beside their `control`, the mean for as many other frequencies.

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
        "control": ("number", "Its mean for as many other frequencies, drawn at random."),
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
            p_values = self.table.set_index("measure")["p_value"]
            findings = {"keeping them": p_values["restricted_loss"], "removing them": p_values["excluded_loss"]}
            sentences.append(verdict(findings, beats="as many other frequencies"))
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
            figures.append(
                plots.neuron_tuning(
                    alive, TUNED_SHARE, title=f"{name}: each neuron's best frequency, and how many are tuned to it"
                )
            )
        return figures


def listed(frequencies: list[int], most: int = 8) -> str:
    named = ", ".join(map(str, frequencies[:most]))
    return named if len(frequencies) <= most else f"{named} and {len(frequencies) - most} more"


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
    return pairs_for(backend_of(model), modulus, operation, equals, sign).problems()


def modular_analysis(
    model: Any,
    modulus: int,
    *,
    operation: Operation = "addition",
    equals: int | bool | None = None,
    sign: int | None = None,
    frequencies: Indices | None = None,
    controls: int = DRAWS,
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
        controls: How many random sets of other frequencies are restricted to and excluded too.
        gradient_logits: How many of each pair's logits are sampled for the gradient symmetricity. None takes all.
        seed: Fixes those logits and the controls.
    """
    backend = backend_of(model)
    pairs, draws = pairs_for(backend, modulus, operation, equals, sign), Draws(controls, seed)
    given = as_frequencies(frequencies, modulus)
    if gradient_logits is not None:
        check_count("gradient_logits", gradient_logits)

    readings, embedding = read_pairs(backend, pairs, neurons=True), backend.token_vectors("embedding", range(modulus))
    restriction = Restriction(readings.logits, pairs)
    intact, shares, in_embedding = restriction.intact(), restriction.shares(), measures.frequency_shares(embedding.T)
    keys = given or measures.key_frequencies(shares)
    neurons = _neuron_table(readings.neurons)
    tuned = neurons["frequency"][neurons["share"] > TUNED_SHARE]
    found = {
        "accuracy": Measure(intact.accuracy()),
        "loss": Measure(intact.loss()),
        "key_share": Measure(float(shares[[k - 1 for k in keys]].sum())),
        **{name: Measure(value) for name, value in _rescored(restriction, keys).items()},
        **algorithm_measures(backend, pairs, readings.logits, gradient_logits, seed),
        "tuned_neurons": _tuned_neurons(neurons, keys),
    }
    drawn = pd.DataFrame(
        {"frequencies": others, **_rescored(restriction, others)} for others in random_frequencies(keys, modulus, draws)
    )
    by_frequency = pd.DataFrame({"frequency": range(1, modulus // 2 + 1)})
    by_frequency = by_frequency.assign(
        key=by_frequency["frequency"].isin(keys),
        logits=shares.numpy(),
        embedding=in_embedding.numpy(),
        neurons=[int((tuned == frequency).sum()) for frequency in by_frequency["frequency"]],
    )
    notes = competence_notes(backend, intact.hits[intact.defined]) or _spread_notes(keys, modulus, found=given is None)
    options = {"controls": controls, "gradient_logits": gradient_logits, "seed": seed, "given_frequencies": given}
    return ModularAnalysis(
        table=pd.DataFrame([_row(name, measure, drawn) for name, measure in found.items()]),
        key_frequencies=keys,
        embedding_frequencies=measures.key_frequencies(in_embedding),
        algorithm=name_algorithm(found, intact.accuracy()),
        frequencies=by_frequency,
        neurons=neurons,
        draws=drawn,
        right_logits=right_logits(readings.logits, pairs).where(intact.defined, math.nan),
        embedding=embedding.float(),
        provenance=provenance(**model_facts(backend), **pairs.facts(), examples=int(intact.defined.sum()), **options),
        notes=notes,
    )


def _rescored(restriction: Restriction, frequencies: list[int]) -> dict[str, float]:
    restricted, excluded = restriction.restricted(frequencies), restriction.excluded(frequencies)
    return {
        "restricted_accuracy": restricted.accuracy(),
        "restricted_loss": restricted.loss(),
        "excluded_accuracy": excluded.accuracy(),
        "excluded_loss": excluded.loss(),
    }


def _row(name: str, measure: Measure, drawn: pd.DataFrame) -> dict[str, Any]:
    controls, p = drawn[name].tolist() if name in drawn else [], math.nan
    if name == "excluded_loss":
        p = p_value(measure.value, controls)
    elif name == "restricted_loss":
        p = p_value(-measure.value, [-loss for loss in controls])
    return {
        "measure": name,
        "value": measure.value,
        "value_low": measure.value_low,
        "value_high": measure.value_high,
        "control": sum(controls) / len(controls) if controls else math.nan,
        "p_value": p,
        "note": measure.note,
    }


def _neuron_table(shares: dict[int, Tensor]) -> pd.DataFrame:
    """A neuron that never varies has no frequency and no share."""
    rows = [
        (layer, neuron, math.nan if own.isnan().any() else int(own.argmax()) + 1, float(own.max()))
        for layer, in_layer in shares.items()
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

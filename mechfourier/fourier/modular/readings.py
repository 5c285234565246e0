"""One model on every pair of residues: its logits, its neurons, and every measure that is taken of them."""

import math
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from scipy import special
from torch import Tensor
from torch.nn.functional import normalize

from mechfourier.core.errors import InputError
from mechfourier.core.stats import LEVEL
from mechfourier.fourier.modular import measures
from mechfourier.fourier.modular.pairs import Pairs
from mechfourier.fourier.modular.restriction import Restriction
from mechfourier.study import COMPETENT, Batch, Study, Tally


class Measure(NamedTuple):
    """One row of the table. A measure that does not apply has no value, and a note that says why."""

    value: float = math.nan
    value_low: float = math.nan
    value_high: float = math.nan
    note: str = ""


class PairReadings:
    """Runs every pair, under whatever is active.

    Args:
        keys: The key frequencies. By default, the model's own.
        gradient_logits: How many of each pair's logits are sampled for the gradient symmetricity.
        neurons: Read the neurons too.

    Attributes:
        neurons: By layer, each neuron's `unit_shares`.
        found: Each measure by its name.
        algorithm: "pizza", "clock" or "neither". It is None if a measure does not apply, or the model cannot add.
    """

    def __init__(
        self,
        model: Any,
        pairs: Pairs,
        keys: list[int] | None,
        gradient_logits: int,
        seed: int,
        *,
        neurons: bool = False,
    ) -> None:
        self.study, self.pairs = Study(model, pairs.problems(every=True), seed=seed), pairs
        logits, self.neurons = self._read(neurons and "mlp" in self.study.parts.writers())
        self.restriction = Restriction(logits, pairs)
        self.intact, self.shares = self.restriction.intact(), self.restriction.shares()
        self.keys = measures.key_frequencies(self.shares) if keys is None else keys
        self.right_logits = logits.gather(-1, pairs.answers.clamp(min=0)[..., None])[..., 0]
        self.top_tokens = logits.argmax(-1)
        self.embedding = self.study.parts.token_vectors("embedding", range(pairs.modulus))
        scores = {"accuracy": self.intact.accuracy(), "loss": self.intact.loss()}
        scores["key_share"] = float(self.shares[[k - 1 for k in self.keys]].sum())
        scores |= self.restriction.scores(self.keys)
        of_algorithm = {
            "distance_irrelevance": self._irrelevance(),
            "gradient_symmetricity": self._symmetricity(min(gradient_logits, pairs.modulus)),
            "circularity": _unless_flat(measures.circularity(self.embedding), "embedding"),
        }
        self.found = {name: Measure(value) for name, value in scores.items()} | of_algorithm
        irrelevance, symmetricity, roundness = (own.value for own in of_algorithm.values())
        has_name = scores["accuracy"] >= COMPETENT and not math.isnan(irrelevance + symmetricity + roundness)
        self.algorithm = measures.algorithm_of(symmetricity, irrelevance, roundness) if has_name else None

    def notes(self) -> list[str]:
        """A warning, if the model gets too few of the pairs that have an answer."""
        defined = self.intact.defined
        return self.study.take(defined.flatten().nonzero()[:, 0]).notes_on(self.top_tokens[defined])

    def _read(self, neurons: bool) -> tuple[Float[Tensor, "a b token"], list[Float[Tensor, "neuron frequency"]]]:
        modulus, points = self.pairs.modulus, self.study.parts.points(["neuron"]) if neurons else ()

        def tally(batch: Batch) -> Tally:
            sums = {}
            for point, x in batch.items():
                sums["lines", point] = measures.line_sums(values := x.cpu().double(), batch.examples, modulus)
                sums["squares", point] = values.square().sum(0)
            return Tally(sums, rows={"logits": batch.logits.float()})

        total = self.study.total(tally, sites=points, logits=True, label="All pairs")
        shares = [measures.unit_shares(total.sums["lines", point], total.sums["squares", point]) for point in points]
        return total.rows["logits"].unflatten(0, (modulus, modulus)), shares

    def _irrelevance(self) -> Measure:
        if not self.pairs.is_addition or self.pairs.modulus % 2 == 0:
            return _not_applying("it needs an odd modulus" if self.pairs.is_addition else "it is for addition")
        return _unless_flat(measures.distance_irrelevance(self.right_logits), "right logit")

    def _symmetricity(self, count: int) -> Measure:
        """The mean cosine between a logit's gradients at the two operands' embeddings, over `count` logits a pair."""
        if not self.pairs.is_addition:
            return _not_applying("it is for addition")
        modulus, generator = self.pairs.modulus, torch.Generator().manual_seed(self.study.seed)
        chosen = torch.ones(modulus**2, modulus).multinomial(count, generator=generator)

        def sampled(logits: Tensor, _targets: Tensor, rows: Tensor) -> Tensor:
            return logits.gather(1, chosen[rows.cpu()].to(logits.device))

        def cosines(batch: Batch) -> Tally:
            directions = normalize(batch.gradient("embed").cpu().double(), dim=-1, eps=torch.finfo(torch.float64).tiny)
            return Tally(rows={"cosines": (directions[0::2] * directions[1::2]).sum(-1)})

        where: dict[str, Any] = {"sites": "embed", "positions": self.pairs.operand_positions, "label": "Gradients"}
        try:
            each = self.study.total(cosines, gradient_of=sampled, **where).rows["cosines"]
        except InputError as error:  # Such as a rounded model.
            return Measure(note=f"Does not apply. {error}")
        mean = float(each.mean())
        if count in (1, modulus):
            return Measure(mean)
        # Every pair is run, so the only error is that of sampling each one's logits.
        variance = float(each.var(1).mean()) * (1 - count / modulus) / each.numel()
        margin = float(special.ndtri(1 - LEVEL / 2)) * math.sqrt(variance)
        return Measure(mean, mean - margin, mean + margin)


def _not_applying(reason: str) -> Measure:
    return Measure(note=f"Does not apply: {reason}.")


def _unless_flat(value: float, what: str) -> Measure:
    return _not_applying(f"the {what} never varies") if math.isnan(value) else Measure(value)

"""What is read from a model on every pair of residues."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from mechfourier.core.edit import Edit, Point
from mechfourier.engine.prompts import PromptBatch, Prompts
from mechfourier.engine.tally import Tally
from mechfourier.fourier.modular.measures import line_sums, unit_shares
from mechfourier.fourier.modular.pairs import Pairs
from mechfourier.models.backends import Backend


@dataclass(frozen=True)
class PairReadings:
    """The logits at the last position, and for each layer that was read its neurons' `unit_shares` there."""

    logits: Float[Tensor, "a b token"]
    neurons: dict[int, Float[Tensor, "neuron frequency"]]


def read_pairs(backend: Backend, pairs: Pairs, *, neurons: bool = False) -> PairReadings:
    points = backend.points(["neuron"]) if neurons and "mlp" in backend.writers() else ()
    modulus = pairs.modulus

    def work(batch: PromptBatch) -> Tally:
        reading = batch.run(points=points)
        tally = Tally(rows={"logits": reading.logits.float()})
        for point, state in reading.states.items():
            values = state.cpu().double()
            tally.sums["lines", point] = line_sums(values, torch.tensor(batch.rows), modulus)
            tally.sums["squares", point] = values.square().sum(0)
        return tally

    total = Prompts(backend, pairs.rows()).total(work, "All pairs")
    shares = [unit_shares(total.sums["lines", point], total.sums["squares", point]) for point in points]
    return PairReadings(total.rows["logits"].unflatten(0, (modulus, modulus)), dict(enumerate(shares)))


def gradient_cosines(backend: Backend, pairs: Pairs, count: int, seed: int) -> Float[Tensor, "pair logit"]:
    """The cosine between a logit's gradients at the two operands' embeddings.

    Each pair has `count` logits, which are drawn without replacement.
    """
    modulus, (first, second) = pairs.modulus, pairs.operand_positions
    generator = torch.Generator().manual_seed(seed)
    chosen = torch.cat([torch.ones(modulus, modulus).multinomial(count, generator=generator) for _ in range(modulus)])

    def work(batch: PromptBatch) -> Tally:
        embeddings = []

        def as_leaf(x: Tensor, point: Point) -> Tensor:
            embeddings.append(x.detach().requires_grad_())
            return embeddings[-1]

        with torch.enable_grad():
            logits = batch.run([Edit((Point("embed"),), as_leaf, "all")]).logits
            targets = logits.gather(1, chosen[batch.rows].to(logits.device)).sum(0).unbind()
        cosines = []
        for target in targets:
            (gradient,) = torch.autograd.grad(target, embeddings[-1], retain_graph=True)
            directions = normalize(gradient.cpu().double(), dim=-1, eps=torch.finfo(torch.float64).tiny)
            cosines.append((directions[:, first] * directions[:, second]).sum(-1))
        return Tally(rows={"cosines": torch.stack(cosines, dim=1)})

    # Reading all positions keeps each prompt whole, so that no operand's gradient is shared with another prompt.
    with torch.inference_mode(False):
        return Prompts(backend, pairs.rows()).total(work, "Gradients", positions="all").rows["cosines"]

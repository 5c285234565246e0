"""A model's loss on texts, images or audio, under any number of conditions."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from mechfourier.core.errors import InputError, warn
from mechfourier.core.stats import ratio_columns
from mechfourier.evaluation.answers import Condition
from mechfourier.models.batching import Tally, may_shortcut
from mechfourier.models.forward import Replay, can_replay, forward
from mechfourier.models.hooks import evaluating, suspended
from mechfourier.models.precision import agree, widened
from mechfourier.models.samples import SampleBatch, Samples

UNLABELLED = ("divergence", "distance")


def units(output: Tensor, batch: SampleBatch) -> tuple[Tensor, Tensor]:
    """The output as one row for each thing that is scored, and the row of the batch that each belongs to."""
    output = widened(output)
    if batch.inputs.scored is not None:
        return output, batch.inputs.scored.nonzero()[:, 0].to(output.device)
    flat = output.flatten(0, -2)
    return flat, torch.arange(len(output), device=output.device).repeat_interleave(len(flat) // len(output))


def per_sample(values: Tensor, owners: Tensor, batch: SampleBatch) -> Tensor:
    return values.new_zeros(len(batch.rows)).index_add(0, owners, values)


def measure(samples: Samples, batch: SampleBatch, output: Tensor, reference: Tensor | None) -> dict[str, Tensor]:
    """For each sample: its total `loss` over `count` units, and its `hits` out of `trials`."""
    output, owners = units(output, batch)
    targets = None if batch.targets is None else batch.targets.to(output.device)
    if samples.objective == "CTC":
        return _transcription(samples, output, targets)
    hits = torch.full_like(output[:, 0], torch.nan)
    if reference is not None:
        reference = units(reference, batch)[0]
    if samples.objective == "distance":
        assert reference is not None
        loss = (output - reference).square().sum(-1)
        if samples.anatomy.head == "none":
            loss = loss / reference.square().sum(-1).clamp(min=1e-12)
    elif samples.objective == "divergence":
        assert reference is not None
        loss = functional.kl_div(output.log_softmax(-1), reference.log_softmax(-1), log_target=True, reduction="none")
        loss, hits = loss.sum(-1), (output.argmax(-1) == reference.argmax(-1)).float()
    elif samples.objective == "regression":
        loss = (output[:, 0] - targets).square()  # type: ignore[operator]
    else:
        assert targets is not None
        loss, hits = functional.cross_entropy(output, targets, reduction="none"), (output.argmax(-1) == targets).float()
    count = per_sample(torch.ones_like(hits), owners, batch)
    return {
        "loss": per_sample(loss, owners, batch),
        "count": count,
        "hits": per_sample(hits, owners, batch),
        "trials": count,
    }


def _transcription(samples: Samples, logits: Tensor, targets: Tensor | None) -> dict[str, Tensor]:
    """CTC loss by character, and words right: the reference's words less the edit distance."""
    assert targets is not None
    tokenizer, blank = samples.processor.tokenizer, samples.anatomy.plain.config.pad_token_id
    sizes = torch.tensor([len(logits)]), torch.tensor([targets.shape[1]])
    loss = functional.ctc_loss(logits.log_softmax(-1)[:, None], targets, *sizes, blank=blank, reduction="sum")
    wanted = tokenizer.decode(targets[0].tolist(), group_tokens=False).split()
    if loss.isinf():
        raise InputError(f"The transcript {' '.join(wanted)[:40]!r} is too long for its clip. Check that they match.")
    heard = tokenizer.decode(logits.argmax(-1).tolist()).split()
    numbers = {"count": targets.shape[1], "hits": len(wanted) - edit_distance(heard, wanted), "trials": len(wanted)}
    return {"loss": loss[None]} | {name: torch.tensor([float(value)]) for name, value in numbers.items()}


def edit_distance(first: Sequence[str], second: Sequence[str]) -> int:
    above = list(range(len(second) + 1))
    for row, word in enumerate(first, 1):
        costs = [row]
        for column, other in enumerate(second):
            costs.append(min(above[column] + (word != other), above[column + 1] + 1, costs[-1] + 1))
        above = costs
    return above[-1]


def intact_output(samples: Samples, batch: SampleBatch) -> Tensor:
    with suspended(samples.anatomy):
        return forward(samples.anatomy, batch.inputs)


@dataclass(frozen=True)
class Losses:
    """Each sample's total loss under each condition, the first being no edit at all."""

    loss: Float[Tensor, "sample condition"]
    hits: Float[Tensor, "sample condition"]
    count: Float[Tensor, " sample"]
    trials: Float[Tensor, " sample"]

    def row(self, conditions: int | Sequence[int]) -> dict[str, float]:
        """Loss, accuracy and the rise in loss with its paired interval, averaged over these conditions."""
        chosen = [conditions] if isinstance(conditions, int) else list(conditions)
        loss = self.loss[:, chosen].mean(1)
        return {
            "loss": float(loss.sum() / self.count.sum()),
            "accuracy": float(self.hits[:, chosen].mean(1).sum() / self.trials.sum()),
            **ratio_columns("damage", loss - self.loss[:, 0], self.count),
        }


def sweep(
    samples: Samples,
    conditions: Sequence[Condition],
    description: str,
    observe: Callable[[SampleBatch, Tensor], list] | None = None,
) -> tuple[Losses, Tally]:
    """Score the model as it stands, then under each condition. `observe` makes one item a sample from an output."""
    anatomy = samples.anatomy
    replays = _replay_holds(samples, conditions)

    def work(batch: SampleBatch) -> Tally:
        replay, parts, tally = Replay(anatomy), [], Tally()
        reference = None
        for index, edits in enumerate([(), *conditions]):
            with replay.running(edits, reads=False) if replays and batch.inputs.shortcuts else nullcontext():
                output = forward(anatomy, batch.inputs, edits=edits)
            if index == 0 and samples.objective in UNLABELLED:
                reference = output
            parts.append(measure(samples, batch, output, reference))
            if observe:
                tally.items[index] = observe(batch, output)
        tally.rows = {
            name: torch.stack([part[name] for part in parts], dim=1).cpu().double() for name in ("loss", "hits")
        }
        tally.rows |= {name: parts[0][name].cpu().double() for name in ("count", "trials")}
        return tally

    total = samples.total(work, description)
    return Losses(**total.rows), total


def _replay_holds(samples: Samples, conditions: Sequence[Condition]) -> bool:
    """Whether starting at a condition's first layer gives what a whole pass does, tried on the first sample."""
    anatomy = samples.anatomy
    if not (conditions and may_shortcut(anatomy) and can_replay(anatomy)):
        return False
    edits, replay, inputs = conditions[-1], Replay(anatomy), samples.batch([0], shortcuts=True).inputs
    with evaluating(anatomy):
        with replay.running((), reads=False):
            forward(anatomy, inputs)
        with replay.running(edits, reads=False):
            replayed = forward(anatomy, inputs, edits=edits)
        whole = forward(anatomy, inputs, edits=edits)
        if agree(replayed, whole, anatomy.dtype, up_to_constant=anatomy.head in ("causal", "masked")):
            return True
    warn("Skipping unchanged layers changed the output on the first input, so every layer is run, which is slower.")
    return False

"""A model's loss on texts, images or audio."""

from typing import TYPE_CHECKING

import torch
from rapidfuzz.distance import Levenshtein
from torch import Tensor
from torch.nn import functional

from mechfourier.core.errors import InputError
from mechfourier.engine.logits import loss_and_top, top_tokens
from mechfourier.models.precision import widened

if TYPE_CHECKING:
    from mechfourier.engine.sample_batch import SampleBatch
    from mechfourier.engine.samples import Samples

UNLABELLED = ("divergence", "distance")


def units(output: Tensor, batch: "SampleBatch") -> tuple[Tensor, Tensor]:
    """The output as one row for each thing that is scored, and the row of the batch that each belongs to."""
    output = widened(output)
    if batch.inputs.scored is not None:
        return output, batch.inputs.scored.nonzero()[:, 0].to(output.device)
    flat = output.flatten(0, -2)
    return flat, torch.arange(len(output), device=output.device).repeat_interleave(len(flat) // len(output))


def measure(samples: "Samples", batch: "SampleBatch", output: Tensor, reference: Tensor | None) -> dict[str, Tensor]:
    """For each sample: its total `loss` over `count` units, and its `hits` out of `trials`."""
    output, owners = units(output, batch)
    if samples.objective == "CTC":
        return _transcription(samples, output, batch.targets.to(output.device))
    if samples.objective in UNLABELLED:
        assert reference is not None
        loss, hits = _against_intact(samples, output, units(reference, batch)[0])
    else:
        loss, hits = _against_labels(samples, output, batch.targets.to(output.device))
    by_unit = {"loss": loss, "count": torch.ones_like(hits), "hits": hits, "trials": torch.ones_like(hits)}
    return {name: x.new_zeros(len(batch.rows)).index_add(0, owners, x) for name, x in by_unit.items()}


def _against_intact(samples: "Samples", output: Tensor, intact: Tensor) -> tuple[Tensor, Tensor]:
    """Each unit's loss, and whether its top choice is kept. That is NaN where the output is no choice."""
    if samples.objective == "divergence":
        own, before = (x.cpu().double().log_softmax(-1) for x in (output, intact))  # fp32 has noise of 1e-7.
        loss = functional.kl_div(own, before, log_target=True, reduction="none")
        return loss.sum(-1).to(output), (top_tokens(output) == top_tokens(intact)).float()
    loss = (output - intact).square().sum(-1)
    if samples.backend.head == "none":
        loss = loss / intact.square().sum(-1).clamp(min=1e-12)
    return loss, torch.full_like(loss, torch.nan)


def _against_labels(samples: "Samples", output: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each unit's loss, and whether it is right. That is NaN for a score."""
    if samples.objective == "regression":
        loss = (output[:, 0] - targets).square()
        return loss, torch.full_like(loss, torch.nan)
    loss, top = loss_and_top(output, targets)
    return loss, (top == targets).float()


def _transcription(samples: "Samples", logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """CTC loss by character, and words right: the reference's words less the edit distance."""
    tokenizer, blank = samples.processor.tokenizer, samples.backend.config.pad_token_id
    sizes = torch.tensor([len(logits)]), torch.tensor([targets.shape[1]])
    loss = functional.ctc_loss(logits.log_softmax(-1)[:, None], targets, *sizes, blank=blank, reduction="sum")
    wanted = tokenizer.decode(targets[0].tolist(), group_tokens=False).split()
    if loss.isinf():
        raise InputError(f"The transcript {' '.join(wanted)[:40]!r} is too long for its clip. Check that they match.")
    heard = tokenizer.decode(logits.argmax(-1).tolist()).split()
    numbers = {
        "count": targets.shape[1],
        "hits": len(wanted) - Levenshtein.distance(heard, wanted),
        "trials": len(wanted),
    }
    return {"loss": loss[None]} | {name: torch.tensor([float(value)]) for name, value in numbers.items()}

"""Some texts, images or clips as one pass of the model, with the tokens that are masked and scored."""

import copy
import random
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from mechfourier.core.edit import Condition, Positions
from mechfourier.data.tokenizing import pad
from mechfourier.engine.batch import Batch, Track
from mechfourier.engine.logits import chunks
from mechfourier.engine.shortcuts import PLAIN, Plan
from mechfourier.engine.text_pieces import Piece
from mechfourier.models.layout import Layout, Pass

if TYPE_CHECKING:
    from mechfourier.engine.samples import Samples

MASKED_SHARE = 0.15


class SampleBatch(Batch):
    """Some texts, images or clips.

    Attributes:
        inputs: The pass.
        targets: A token for each scored position, a label for each sample, or a transcript's tokens. Empty if unknown.
        tokens: For text, the token ids before any masking.
        real: The positions that are not padding. None where nothing is padded, as in an image.
    """

    dataset: "Samples"

    def __init__(self, samples: "Samples", rows: list[int], plan: Plan, positions: Positions) -> None:
        super().__init__(samples, rows, plan, positions)
        sources, labels = [samples.origin[row] for row in rows], samples.labels
        self.targets = torch.empty(0) if labels is None else torch.stack([labels[source] for source in sources])
        self.tokens = torch.empty(0)
        self.real: Tensor | None = None
        if self.backend.modality == "text":
            inputs = self._text_inputs(samples, [samples.pieces[row] for row in rows])
        elif self.backend.modality == "audio":
            inputs = self._audio_inputs(samples, sources[0])
        else:
            inputs = Pass(samples.media(sources))
        self.inputs = replace(inputs, shortcuts=plan.trims, examples=torch.tensor(sources), known=self.known)
        self._track = Track(self.inputs, len(rows) * max(samples.length(row) for row in rows))
        self.pair(())  # Its inputs may be run directly, under the active edits.

    def parts(self) -> Iterator["SampleBatch"]:
        """The batch as it is if only some of its tokens are scored, so that all their logits never exist at once."""
        scored = self.inputs.scored
        if scored is None or self.dataset.objective not in ("next-token", "masked-LM"):
            yield self
            return
        numbers = scored.flatten().cumsum(0).view_as(scored) - 1
        for units in chunks(len(self.targets), self.backend.n_logits):
            part = copy.copy(self)
            part.units, part.targets = units, self.targets[units]
            part.inputs = replace(self.inputs, scored=scored & (units.start <= numbers) & (numbers < units.stop))
            yield part

    def last_row(self) -> "SampleBatch":
        return self.dataset.batch(self.rows[-1:], PLAIN, self.positions)

    def track(self, condition: Condition) -> Track:
        self.pair([condition])
        return self._track

    def _audio_inputs(self, samples: "Samples", source: int) -> Pass:
        main, self.real = samples.clip(source)
        if self.real is None:
            return Pass(main)
        layout = Layout.of_mask(self.real, example=torch.tensor([[source]]), known=self.known)
        return Pass(main, layout=layout, scored=self.real)

    def _text_inputs(self, samples: "Samples", pieces: list[Piece]) -> Pass:
        self.tokens, mask = pad([piece.ids.tolist() for piece in pieces], samples.padding_id)
        self.real = real = mask > 0
        options = {"attention_mask": mask}
        second = real & (torch.arange(mask.shape[1]) >= torch.tensor([[len(p.ids) - p.second_segment] for p in pieces]))
        if second.any():
            options["token_type_ids"] = second.long()
        main = self.tokens
        scored = None if self.backend.head == "classifier" else real
        if samples.masks_tokens:
            ordinary = real & ~torch.isin(main, samples.special)
            scored = torch.stack([_masks(samples.seed, *pair) for pair in zip(pieces, ordinary, strict=True)])
            main, self.targets = main.masked_fill(scored, self.backend.tokenizer.mask_token_id), main[scored]
        elif samples.scored and samples.objective == "next-token":
            is_target = real.clone()
            for own, piece in zip(is_target, pieces, strict=True):
                if piece.targets is not None:
                    own[: len(piece.ids)] = torch.from_numpy(piece.targets)
            scored, self.targets = torch.nn.functional.pad(is_target[:, 1:], (0, 1)), main[:, 1:][is_target[:, 1:]]
        examples = torch.tensor([[piece.example] for piece in pieces])
        return Pass(main, options, Layout.of_mask(mask, example=examples, known=self.known), scored)


def _masks(seed: int, piece: Piece, ordinary: Tensor) -> Tensor:
    """Seeded by the piece itself, so that it has the same masks in any batch."""
    places = ordinary.nonzero().flatten().tolist()
    rng = random.Random(f"{seed} {(piece.ids if piece.twin is None else piece.twin).tolist()}")
    chosen = torch.zeros_like(ordinary)
    chosen[rng.sample(places, max(1, round(MASKED_SHARE * len(places))))] = True
    return chosen

"""Texts, images and audio as one model's inputs, with what it should predict for them."""

import random
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mechfourier.core.errors import InputError, check_count, warn
from mechfourier.data.labelled import Labelled, class_ids
from mechfourier.data.media import Audio, Images
from mechfourier.data.sources import as_data
from mechfourier.data.tokenizing import bos_id, pad
from mechfourier.models.anatomy import Anatomy
from mechfourier.models.batching import Tally, may_shortcut, over_batches, padded_batches
from mechfourier.models.devices import require_same_work
from mechfourier.models.forward import Pass
from mechfourier.models.hooks import RunningBatch, model_facts, record_of, setting
from mechfourier.models.layout import Layout

MASKED_SHARE = 0.15
_DEFAULT_WINDOW = 512


@dataclass(frozen=True)
class SampleBatch:
    """A forward pass over some samples, and what to make of its output.

    Attributes:
        rows: Which samples these are.
        inputs: The pass.
        targets: A token for each scored position, a label for each sample, or a transcript's tokens. None if unknown.
        tokens: For text, the token ids before any masking.
        real: For text, the positions that are not padding.
        ordinary: For text, the positions that are neither padding nor a special token.
    """

    rows: list[int]
    inputs: Pass
    targets: Tensor | None = None
    tokens: Any = None
    real: Any = None
    ordinary: Any = None


class Samples:
    """Data cut into the pieces that a model takes. Long texts are split, never cut short.

    Args:
        anatomy: The model.
        data: Anything that `as_data` takes.
        max_tokens: The longest piece of text, special tokens included.
        sample: Use at most this many pieces, drawn at random.
        seed: Fixes that draw, and which tokens are masked. A piece has the same masks in any batch.
        scored: False leaves text unmasked and ignores labels, for reading hidden states.

    Attributes:
        objective: "masked-LM", "next-token", "label", "regression", "CTC", "divergence" or "distance".
        origin: For each piece, the row of `data` that it comes from.
    """

    def __init__(
        self,
        anatomy: Anatomy,
        data: Any,
        *,
        max_tokens: int | None = None,
        sample: int | None = None,
        seed: int = 0,
        scored: bool = True,
    ) -> None:
        self.anatomy, self.seed, self._scored = anatomy, seed, scored
        self.notes: list[str] = []
        self._data: Any = as_data(data, anatomy.modality)
        self.size = len(self._data)
        self._labels = self._model_labels() if scored else None
        self.objective = self._objective()
        self.origin = list(range(self.size))
        if sample is not None:
            check_count("sample", sample)
        if anatomy.modality == "text":
            self._cut_texts(max_tokens, sample)
        elif sample is not None and sample < self.size:
            self.origin = sorted(random.Random(seed).sample(self.origin, sample))

    def __len__(self) -> int:
        return len(self.origin)

    def facts(self) -> dict[str, Any]:
        """For a result's provenance."""
        size = {"examples": self.size, "pieces_used": len(self), "seed": self.seed}
        return {**model_facts(self.anatomy), **size, **({"objective": self.objective} if self._scored else {})}

    def total(self, work: Callable[[SampleBatch], Tally], description: str) -> Tally:
        """Total `work` over batches of the pieces."""
        anatomy, shortcuts = self.anatomy, may_shortcut(self.anatomy)
        require_same_work(anatomy, self._fingerprint)
        if anatomy.modality == "text":
            batches = padded_batches(anatomy, [len(piece) for piece in self._pieces], reorder=shortcuts)
        elif anatomy.modality == "image":
            patches = (anatomy.plain.config.image_size // anatomy.plain.config.patch_size) ** 2
            batches = padded_batches(anatomy, [patches + 1] * len(self), reorder=False)
        else:  # Wav2Vec2 normalises over time, so padding would change a clip's result.
            batches = [[row] for row in range(len(self))]

        def run(rows: list[int]) -> Tally:
            batch = self.batch(rows, shortcuts=shortcuts)
            mask = None if batch.real is None else batch.real.long().to(anatomy.device)
            with setting(record_of(anatomy.model), batch=RunningBatch([self.origin[row] for row in rows], mask)):
                return work(batch)

        return over_batches(anatomy, batches, run, description)

    def _fingerprint(self) -> list[Any]:
        """Enough to tell other data from this. Images and clips are slow to load, so two stand for them all."""
        labels = [label.tolist() for label in (() if self._labels is None else self._labels)]
        if self.anatomy.modality == "text":
            return [self.seed, labels, [zlib.crc32(piece) for piece in self._pieces]]
        ends = [self.batch([row]).inputs.main.flatten()[::97] for row in (0, len(self) - 1)]
        return [self.origin, labels, [values.round().int().tolist() for values in ends]]

    def batch(self, rows: list[int], *, shortcuts: bool = False) -> SampleBatch:
        sources = [self.origin[row] for row in rows]
        labels = None if self._labels is None else torch.stack([self._labels[source] for source in sources])
        if self.anatomy.modality == "text":
            return self._text_batch(rows, labels, shortcuts)
        if self.anatomy.modality == "image":
            main = self.processor([self._data.load(source) for source in sources], return_tensors="pt")["pixel_values"]
        else:
            extractor = getattr(self.processor, "feature_extractor", self.processor)
            clip = self._data.load(sources[0], extractor.sampling_rate)
            main = extractor(clip, sampling_rate=extractor.sampling_rate, return_tensors="pt")["input_values"]
        return SampleBatch(rows, Pass(main, shortcuts=shortcuts), labels)

    @property
    def processor(self) -> Any:
        if (found := getattr(self.anatomy.model, "processor", None)) is None:
            raise InputError(f"{self.anatomy.name} has no {self.anatomy.modality} processor. Load it with mf.load.")
        return found

    def _objective(self) -> str:
        head = self.anatomy.head
        if head in ("masked", "causal"):
            return "masked-LM" if head == "masked" else "next-token"
        is_regression = head == "classifier" and self.anatomy.plain.config.num_labels == 1
        if self._labels is not None:
            return "CTC" if head == "ctc" else "regression" if is_regression else "label"
        return "distance" if head == "none" or is_regression else "divergence"

    def _model_labels(self) -> Sequence[Tensor] | Tensor | None:
        data, head = self._data, self.anatomy.head
        given = data.transcripts if isinstance(data, Audio) else getattr(data, "labels", None)
        if given is None:
            return None
        if head != ("ctc" if isinstance(data, Audio) else "classifier"):
            self.notes.append(warn(f"{self.anatomy.name} has no head for the data's labels, so they are not used."))
            return None
        if isinstance(data, Audio):
            return [self._transcript_ids(text, row) for row, text in enumerate(given)]
        try:
            return class_ids(given, data.classes, self.anatomy.plain.config)
        except InputError as error:
            if not isinstance(data, Images):
                raise
            self.notes.append(warn(f"{error} The labels are not used; damage is divergence from the intact model."))
            return None

    def _transcript_ids(self, text: str, row: int) -> Tensor:
        tokenizer = self.processor.tokenizer
        vocabulary = tokenizer.get_vocab()
        words = (text.lower() if "e" in vocabulary and "E" not in vocabulary else text.upper()).split()
        if digit := next((c for c in text if c.isdigit() and c not in vocabulary), None):
            raise InputError(f"Transcript {row} holds {digit!r}, which the model cannot write. Spell numbers out.")
        spoken = " ".join(filter(None, ("".join(c for c in word if c in vocabulary) for word in words)))
        if not spoken:
            raise InputError(f"Transcript {row}, {text!r}, has no letter that the model can write.")
        return torch.tensor(tokenizer(spoken, add_special_tokens=False)["input_ids"])

    def _cut_texts(self, max_tokens: int | None, sample: int | None) -> None:
        anatomy, tokenizer = self.anatomy, self.anatomy.tokenizer
        if max_tokens is not None:
            check_count("max_tokens", max_tokens, 4)
        if self.objective == "masked-LM" and tokenizer.mask_token_id is None:
            raise InputError(f"The tokenizer of {anatomy.name} has no mask token.")
        self._special = torch.tensor(
            [i for i in tokenizer.all_special_ids if i != tokenizer.unk_token_id], dtype=torch.long
        )
        if anatomy.head == "causal" or tokenizer.cls_token_id is None:
            self._opening, self._closing = [bos_id(tokenizer)] * anatomy.model.cfg.default_prepend_bos, []
            self._special = torch.tensor(tokenizer.all_special_ids, dtype=torch.long)
        else:
            closing = tokenizer.eos_token_id if tokenizer.sep_token_id is None else tokenizer.sep_token_id
            self._opening, self._closing = [tokenizer.cls_token_id], [closing]
        order = list(range(self.size))
        if sample is not None:
            random.Random(self.seed).shuffle(order)
        window = min(max_tokens or _DEFAULT_WINDOW, anatomy.context)
        found: list[tuple[int, np.ndarray, int]] = []
        for done, row in enumerate(order, 1):
            found += [(row, np.array(ids, dtype=np.int32), first) for ids, first in self._pieces_of(row, window)]
            if sample is not None and done >= sample and len(found) >= 4 * sample:  # Enough to draw from.
                break
        if sample is not None and len(found) > sample:
            found = sorted(random.Random(self.seed).sample(found, sample), key=lambda piece: piece[0])
        if not found:
            raise InputError("There is too little text: no text has a token to predict.")
        self.origin, self._pieces, self._first_segment = (list(column) for column in zip(*found, strict=True))

    def _pieces_of(self, row: int, window: int) -> list[tuple[list[int], int]]:
        """A text's pieces, each with the length of its first segment."""
        data, tokenizer = self._data, self.anatomy.tokenizer
        if isinstance(data, Labelled) and self._labels is not None:
            encoded = tokenizer(data.texts[row], None if data.pairs is None else data.pairs[row], verbose=False)
            ids = encoded["input_ids"]
            if len(ids) > self.anatomy.context:
                raise InputError(
                    f"Text {row} takes {len(ids)} tokens, but the model takes {self.anatomy.context}. "
                    "A label belongs to the whole text, so it cannot be split: shorten it."
                )
            return [(ids, len(ids) - sum(encoded.get("token_type_ids", ())))]
        if isinstance(data, Labelled):
            text = data.texts[row] + ("" if data.pairs is None else f" {data.pairs[row]}")
        else:
            text = data[row]
        ids = tokenizer.encode(text, add_special_tokens=False, verbose=False) if text.strip() else []
        room = window - len(self._opening) - len(self._closing)
        # Nothing predicts a piece's first token, so without an opening one it repeats the last piece's end.
        overlap = int(self._scored and self.objective == "next-token" and not self._opening)
        count = -(-(len(ids) - overlap) // (room - overlap))
        bounds = [(len(ids) - overlap) * piece // max(count, 1) for piece in range(count + 1)]
        bodies = [ids[start : end + overlap] for start, end in pairwise(bounds)]
        if self.objective == "masked-LM":
            bodies = [body for body in bodies if set(body) - set(self._special.tolist())]
        return [(piece := [*self._opening, *body, *self._closing], len(piece)) for body in bodies]

    def _text_batch(self, rows: list[int], labels: Tensor | None, shortcuts: bool) -> SampleBatch:
        tokenizer = self.anatomy.tokenizer
        # A decoder classifier finds each row's end by its config's padding token, not by the mask.
        pads = self.anatomy.plain.config if self.anatomy.head == "classifier" else tokenizer
        tokens, mask = pad([self._pieces[row].tolist() for row in rows], pads.pad_token_id or 0)
        real = mask > 0
        ordinary = real & ~torch.isin(tokens, self._special)
        options = {"attention_mask": mask}
        segments = (torch.arange(tokens.shape[1]) >= torch.tensor([[self._first_segment[row]] for row in rows])) & real
        if segments.any():
            options["token_type_ids"] = segments.long()
        main, scored, targets = tokens, None if self.anatomy.head == "classifier" else real, labels
        if self._scored and self.objective == "masked-LM":
            scored = torch.stack([self._masks(row, may) for row, may in zip(rows, ordinary, strict=True)])
            main, targets = tokens.masked_fill(scored, tokenizer.mask_token_id), tokens[scored]
        elif self._scored and self.objective == "next-token":
            scored, targets = torch.nn.functional.pad(real[:, 1:], (0, 1)), tokens[:, 1:][real[:, 1:]]
        inputs = Pass(main, options, Layout.of_mask(mask), scored, shortcuts)
        return SampleBatch(rows, inputs, targets, tokens, real, ordinary)

    def _masks(self, row: int, ordinary: Tensor) -> Tensor:
        places = ordinary.nonzero().flatten().tolist()
        rng = random.Random(f"{self.seed} {self._pieces[row].tolist()}")
        chosen = torch.zeros_like(ordinary)
        chosen[rng.sample(places, max(1, round(MASKED_SHARE * len(places))))] = True
        return chosen

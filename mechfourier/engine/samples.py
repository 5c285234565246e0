"""Texts, images and audio as a dataset, with what the model should predict for them."""

import copy
import operator
import random
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor

from mechfourier.core.edit import ByRow, Condition, Position, Positions
from mechfourier.core.errors import InputError, check_count, warn
from mechfourier.data.labels import class_ids
from mechfourier.data.media import Audio, Images
from mechfourier.data.sources import as_data
from mechfourier.engine.batch import Name
from mechfourier.engine.dataset import Dataset, Measures, Observer
from mechfourier.engine.losses import UNLABELLED, measure
from mechfourier.engine.sample_batch import SampleBatch
from mechfourier.engine.shortcuts import PLAIN, Plan, padded_batches, token_budget
from mechfourier.engine.text_pieces import Cutter, Piece
from mechfourier.models.backends import Backend
from mechfourier.models.families import is_encoder_only
from mechfourier.models.forward import forward
from mechfourier.models.layout import own_indices, unknown_position
from mechfourier.models.record import suspended


def _added(first: Any, second: Any) -> Any:
    """The measures of two parts of a batch, row by row."""
    return first + second if isinstance(first, Tensor) else list(map(operator.add, first, second))


class Samples(Dataset[SampleBatch]):
    """Texts, chats, token ids, images or clips. Its rows are the pieces that the model takes.

    Args:
        backend: The model.
        data: Anything that `as_data` takes.
        max_tokens: The longest piece of text, special tokens included.
        sample: Use at most this many pieces, drawn at random.
        seed: Fixes that draw, and which tokens are masked.
        scored: False leaves text unmasked and ignores labels, for reading hidden states.
        against_bare: Without labels, measure the change from the model with no hook at all, not from it as it stands.

    Attributes:
        objective: "masked-LM", "next-token", "label", "regression", "CTC", "divergence" or "distance".
        max_tokens: For text, the length that pieces are held to: never more than the model's context.
    """

    usual_positions = "all"
    _columns = ("origin", "pieces")

    def __init__(
        self,
        backend: Backend,
        data: Any,
        *,
        max_tokens: int | None = None,
        sample: int | None = None,
        seed: int = 0,
        scored: bool = True,
        against_bare: bool = False,
    ) -> None:
        if sample is not None:
            check_count("sample", sample)
        self._data = cast(Any, as_data(data, backend.modality))
        super().__init__(backend, len(self._data), range(len(self._data)))
        self.seed, self.scored, self._against_bare = seed, scored, against_bare
        self.labels = self._model_labels() if scored else None
        self.objective = self._objective()
        self.pieces: list[Piece] = []
        self.max_tokens: int | None = None
        if backend.modality == "text":
            # A classifier's states must be read on a pair as it is scored: in one piece, with both its segments.
            has_pairs = backend.head == "classifier" and getattr(self._data, "pairs", None) is not None
            whole = has_pairs or self.labels is not None
            self._cutter = Cutter(backend, self._data, max_tokens, self.objective if scored else None, whole)
            self.pieces, self.max_tokens = self._cutter.pieces(self._data, sample, seed), self._cutter.window
            self.origin = [piece.example for piece in self.pieces]
            self.special = torch.tensor(sorted(self._cutter.special), dtype=torch.long)
        elif sample is not None and sample < self.size:
            self.origin = sorted(random.Random(seed).sample(self.origin, sample))

    def with_data(self, data: Any) -> "Samples":
        """The same rows of other data, cut and masked as these are."""
        other = copy.copy(self)
        other._data, other.labels = data, None
        other.pieces = self._cutter.twins(data, self.pieces) if self.pieces else []
        return other

    def cut_to_openings(self, max_tokens: int) -> None:
        """Keep the start of each piece, with the token that closes an encoder's input."""
        self.max_tokens = self.max_tokens and min(self.max_tokens, max_tokens)
        for row, piece in enumerate(self.pieces):
            ids = piece.ids[:max_tokens].copy()
            if self.backend.head != "causal" and int(piece.ids[-1]) in self.special:
                ids[-1] = piece.ids[-1]
            self.pieces[row] = replace(piece, ids=ids)

    def facts(self) -> dict[str, Any]:
        facts = super().facts() | {"pieces_used": len(self), "seed": self.seed}
        if self.max_tokens is not None:
            facts["max_tokens"] = self.max_tokens
        return facts | {"objective": self.objective} if self.scored else facts

    def token_rows(self) -> list[list[int]] | None:
        return [piece.ids.tolist() for piece in self.pieces] or None

    def fingerprint(self) -> list[Any]:
        labels = [label.tolist() for label in (() if self.labels is None else self.labels)]
        if self.pieces:
            return [self.seed, labels, [zlib.crc32(piece.ids.data) for piece in self.pieces]]
        # Images and clips are slow to load, so two stand for them all.
        ends = [self.media([source]).flatten()[::97] for source in (self.origin[0], self.origin[-1])]
        return [self.origin, labels, [values.round().int().tolist() for values in ends]]

    def length(self, row: int) -> int:
        """How many positions a row takes."""
        if self.pieces:
            return len(self.pieces[row].ids)
        if self.backend.modality == "image":
            return self._image_length
        return token_budget(self.backend)  # Wav2Vec2 normalises over time, so each clip runs alone, with no padding.

    def indices_of(self, position: Position, row: int) -> list[int]:
        """Where a position that differs by example stands in a row."""
        if not isinstance(position, ByRow):
            raise unknown_position(position)
        if self.backend.modality == "audio" or (self.pieces and self.pieces[row].count > 1):
            raise InputError("Positions that differ by row need problems, images, or texts that fit max_tokens=.")
        return own_indices(position, self.origin[row], self.size, self.length(row))

    @cached_property
    def _image_length(self) -> int:
        height, width = self.media(self.origin[:1]).shape[2:]  # The processor decides, whatever the config says.
        return 1 + height * width // self.backend.config.patch_size**2

    def batch(self, rows: list[int], plan: Plan = PLAIN, positions: Positions | None = None) -> SampleBatch:
        return SampleBatch(self, rows, plan, positions or self.usual_positions)

    def batches(self, plan: Plan) -> list[list[int]]:
        lengths = [self.length(row) for row in range(len(self))]
        return padded_batches(self.backend, lengths, reorder=plan.trims, copies=plan.copies)

    def score(
        self, batch: SampleBatch, conditions: Mapping[Name, Condition], observe: Observer | None = None
    ) -> Iterator[tuple[Name, Measures]]:
        reference, needs_reference = None, self.objective in UNLABELLED
        if needs_reference and self._against_bare:
            with suspended(self.backend):
                reference = forward(self.backend, batch.inputs)
        elif needs_reference and all(conditions.values()):
            reference = batch.run().logits
        for name, reading in batch.run_each(conditions):
            if not conditions[name]:  # The empty condition comes first.
                batch.intact = reading.output
                reference = reading.logits if needs_reference and reference is None else reference
            totals: dict[str, Any] = {}
            for part in batch.parts():
                output = reading.output[part.units]
                own = {key: x.cpu().double() for key, x in measure(self, part, output, reference).items()}
                for key, values in (own | (observe(part, output) if observe else {})).items():
                    totals[key] = _added(totals[key], values) if key in totals else values
            yield name, totals

    @property
    def is_split(self) -> bool:
        return any(piece.count > 1 for piece in self.pieces)

    @property
    def masks_tokens(self) -> bool:
        return self.scored and self.objective == "masked-LM"

    @property
    def is_bidirectional(self) -> bool:
        """Whether the model is an encoder, in which the last position is no more telling than any other."""
        if self.backend.modality != "text":
            return True
        if self.backend.head == "causal":
            return False
        return self.backend.tokenizer.cls_token_id is not None or is_encoder_only(self.backend.config)

    @property
    def padding_id(self) -> int:
        # A decoder classifier finds each row's end by its config's padding token, not by the mask.
        owner = self.backend.config if self.backend.head == "classifier" else self.backend.model.tokenizer
        token = getattr(owner, "pad_token_id", None) or 0
        if token >= self.backend.vocab_size and self.backend.head == "classifier":
            raise InputError(
                f"The padding token of {self.backend.name} has the id {token}, beyond its embeddings. "
                "Call resize_token_embeddings before loading the model."
            )
        return token if token < self.backend.vocab_size else 0

    @property
    def processor(self) -> Any:
        if (found := getattr(self.backend.model, "processor", None)) is None:
            raise InputError(f"{self.backend.name} has no {self.backend.modality} processor. Load it with mf.load.")
        return found

    def media(self, sources: list[int]) -> Tensor:
        """The pixels of some of the images, or the samples of one clip."""
        if self.backend.modality == "image":
            return self.processor([self._data.load(source) for source in sources], return_tensors="pt")["pixel_values"]
        return self.clip(sources[0])[0]

    def clip(self, source: int) -> tuple[Tensor, Tensor | None]:
        """One clip as the model takes it. If that pads it to a fixed length, also the positions that the clip fills."""
        extractor = getattr(self.processor, "feature_extractor", self.processor)
        rate = extractor.sampling_rate
        sound = self._data.load(source, rate)
        features = extractor(sound, sampling_rate=rate, return_tensors="pt")
        if "input_values" in features:
            return features["input_values"], None
        if len(sound) > extractor.n_samples:  # Whisper's extractor would cut it short.
            raise InputError(
                f"Clip {source} lasts {len(sound) / rate:.1f} s, but {self.backend.name} takes "
                f"{extractor.n_samples / rate:g} s at most. Split it."
            )
        positions = self.backend.config.max_source_positions
        return features["input_features"], torch.arange(positions)[None] * extractor.n_samples < len(sound) * positions

    def _objective(self) -> str:
        head, has_labels = self.backend.head, self.labels is not None
        if head == "masked":
            return "masked-LM"
        if head == "causal":
            return "next-token"
        if head == "none":
            return "distance"
        if head == "ctc":
            return "CTC" if has_labels else "divergence"
        if self.backend.config.num_labels == 1:
            return "regression" if has_labels else "distance"
        return "label" if has_labels else "divergence"

    def _model_labels(self) -> Sequence[Tensor] | Tensor | None:
        data, head = self._data, self.backend.head
        given = data.transcripts if isinstance(data, Audio) else getattr(data, "labels", None)
        if given is None:
            return None
        if head != ("ctc" if isinstance(data, Audio) else "classifier"):
            self.notes.append(warn(f"{self.backend.name} has no head for the data's labels, so they are not used."))
            return None
        if isinstance(data, Audio):
            return [self._transcript_ids(text, row) for row, text in enumerate(given)]
        try:
            return class_ids(given, data.classes, self.backend.config)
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

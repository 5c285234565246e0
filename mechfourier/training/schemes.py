"""The outlier paper's three ways of turning a corpus into pre-training sequences."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np
from transformers import PreTrainedTokenizerBase

from mechfourier.core.errors import InputError, import_extra
from mechfourier.core.files import atomic
from mechfourier.core.options import progress
from mechfourier.training.pretraining_recipes import Pretraining

SCHEMES = ("SENTENCE", "CHUNK", "SENTENCE_FREQ")
_TOKEN = np.uint32
_COUNTED_AT_ONCE = 2**22

Splitter = Callable[[str], Iterable[str]]


def spacy_sentences() -> Splitter:
    """spaCy's rule-based sentencizer, which the paper uses. It needs no trained model."""
    pipeline = import_extra("spacy", "spacy").blank("en")
    pipeline.add_pipe("sentencizer")
    pipeline.max_length = 2**22
    return lambda text: [sentence.text for sentence in pipeline(text).sents]


def write_streams(texts: Iterable[str], tokenizer: PreTrainedTokenizerBase, split: Splitter, folder: Path) -> None:
    """Tokenize a corpus onto disk twice: with a separator after each sentence, and with none."""
    sentences: Iterator[str] = (sentence for text in progress(texts, "Tokenizing") for sentence in split(text))
    with (
        atomic(folder / "sentences.bin") as separated_path,
        atomic(folder / "plain.bin") as plain_path,
        separated_path.open("wb") as separated,
        plain_path.open("wb") as plain,
    ):
        while chunk := list(islice(sentences, 1024)):
            rows = [row for row in tokenizer(chunk, add_special_tokens=False, verbose=False)["input_ids"] if row]
            separated.write(np.array([i for row in rows for i in (*row, tokenizer.sep_token_id)], _TOKEN).tobytes())
            plain.write(np.array([i for row in rows for i in row], _TOKEN).tobytes())


class Sequences:
    """A scheme's sequences, read from the streams on disk. Each starts with [CLS] and ends with [SEP].

    Attributes:
        frequent: For SENTENCE_FREQ, which token ids are ordinary and above the threshold.
        rare: For SENTENCE_FREQ, the ordinary token ids that occur, but below the threshold.
    """

    def __init__(self, folder: Path, scheme: str, tokenizer: PreTrainedTokenizerBase, recipe: Pretraining) -> None:
        path = folder / ("plain.bin" if scheme == "CHUNK" else "sentences.bin")
        self._body, self._recipe, self._tokenizer = recipe.length - 2, recipe, tokenizer
        self._size = path.stat().st_size // _TOKEN().itemsize // self._body
        if not self._size:
            raise InputError(f"The corpus is shorter than one sequence of {recipe.length} tokens.")
        self._stream = np.memmap(path, _TOKEN, "r")
        self.frequent, self.rare = np.zeros(len(tokenizer), dtype=bool), np.zeros(0, dtype=int)
        self._plain = np.memmap(folder / "plain.bin", _TOKEN, "r")
        if scheme == "SENTENCE_FREQ":
            self._split_vocabulary(recipe.threshold)

    def counts(self) -> np.ndarray:
        """How often each token of the corpus is expected under this scheme, separators apart."""
        counts = self._corpus_counts.astype(float)
        if len(self.rare):
            replaced = self._recipe.replaced * counts * self.frequent
            counts -= replaced
            counts[self.rare] += replaced.sum() / len(self.rare)
        return counts

    @cached_property
    def _corpus_counts(self) -> np.ndarray:
        counts = np.zeros(len(self.frequent), dtype=np.int64)
        for start in range(0, len(self._plain), _COUNTED_AT_ONCE):
            counts += np.bincount(self._plain[start : start + _COUNTED_AT_ONCE], minlength=len(counts))
        return counts

    def _split_vocabulary(self, threshold: float) -> None:
        counts = self._corpus_counts.copy()
        counts[self._tokenizer.all_special_ids] = 0
        self.frequent = counts > threshold * len(self._plain)
        self.rare = np.flatnonzero((counts > 0) & ~self.frequent)
        if not len(self.rare) or not self.frequent.any():
            side = "above" if len(self.rare) else "below"
            raise InputError(
                f"No token of this corpus of {len(self._plain):,} lies {side} the frequency {threshold:g}, so "
                "SENTENCE_FREQ would replace nothing. Use a larger corpus, or another threshold=."
            )

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> np.ndarray:
        if not 0 <= index < self._size:
            raise IndexError(index)
        body = self._stream[index * self._body : (index + 1) * self._body].astype(np.int64)
        if len(self.rare):  # Seeded by the sequence, so that the changed corpus is the same in every epoch.
            rng = np.random.default_rng([self._recipe.seed, index])
            replaced = self.frequent[body] & (rng.random(len(body)) < self._recipe.replaced)
            body[replaced] = rng.choice(self.rare, replaced.sum())
        return np.concatenate([[self._tokenizer.cls_token_id], body, [self._tokenizer.sep_token_id]])

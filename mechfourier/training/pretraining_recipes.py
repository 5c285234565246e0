"""The settings of a pre-training run, and its presets."""

from dataclasses import dataclass

from mechfourier.core.errors import InputError
from mechfourier.training.recipes import check_counts, check_rates, check_shares


@dataclass(frozen=True)
class Pretraining:
    """Everything that decides a pre-training run, apart from its corpus and scheme.

    Attributes:
        layers: The number of blocks.
        width: The hidden size. The MLPs are four times as wide.
        length: The number of tokens in a sequence.
        batch_size: Sequences in a step, over all processes.
        steps: Optimizer steps of AdamW, with linear warm-up and decay.
        learning_rate: The peak learning rate.
        warmup_steps: The number of steps over which the rate rises to its peak.
        tokenizer: A BERT-like tokenizer's name or folder.
        vocab_size: Train a vocabulary of this size on the corpus, in that tokenizer's style, and use it instead.
        threshold: The frequency that parts frequent tokens from rare ones in SENTENCE_FREQ.
        checkpoint_steps: Save this often. Every checkpoint is kept, for `emergence`.
        seed: Fixes the shared initialisation, the order of the data and the masks.
        heads: The number of attention heads in a block. By default, each is 64 wide.
        dropout: The share of hidden values and attention weights that training drops.
        beta2: The decay of AdamW's mean squared gradient.
        replaced: The share of the frequent tokens' occurrences that SENTENCE_FREQ replaces by rare tokens.
    """

    layers: int = 8
    width: int = 512
    length: int = 256
    batch_size: int = 128
    steps: int = 327_500
    learning_rate: float = 1e-4
    warmup_steps: int = 10_000
    tokenizer: str = "google-bert/bert-base-uncased"
    vocab_size: int | None = None
    threshold: float = 1e-5
    checkpoint_steps: int = 20_000
    seed: int = 0
    heads: int | None = None
    dropout: float = 0.1
    beta2: float = 0.999
    replaced: float = 0.5

    def __post_init__(self) -> None:
        check_counts(self, layers=1, width=1, length=8, batch_size=1, steps=1, warmup_steps=0)
        check_counts(self, vocab_size=16, checkpoint_steps=1, seed=0, heads=1)
        check_rates(self, "learning_rate")
        check_shares(self, "dropout", "beta2", "replaced")
        if self.heads and self.width % self.heads:
            raise InputError(f"width={self.width} cannot be shared evenly between heads={self.heads}.")
        if not self.heads and self.width > 64 and self.width % 64:
            raise InputError(f"width={self.width} must be a multiple of 64, the width of a head.")


PRETRAINING_PRESETS = {
    "bert-medium": Pretraining(),
    # Short sequences and the long warm-up let it learn to use context. The high rate then makes its dimensions uneven.
    "narrow": Pretraining(
        layers=4,
        width=64,
        heads=4,
        length=8,
        batch_size=64,
        steps=4800,
        learning_rate=1e-2,
        warmup_steps=2400,
        dropout=0.0,
        vocab_size=128,
        threshold=0.005,
        replaced=0.05,  # With 15% or more replaced, it learns only the frequencies.
        checkpoint_steps=300,
    ),
    "small": Pretraining(
        layers=4,
        width=128,
        length=64,
        batch_size=32,
        steps=1000,
        learning_rate=1e-3,
        warmup_steps=100,
        vocab_size=8192,
        checkpoint_steps=200,
    ),
}

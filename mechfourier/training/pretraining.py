"""Pre-training BERT from one initialisation under each scheme, and comparing the outliers that it grows."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
from plotly.graph_objects import Figure
from transformers import BertConfig, BertForMaskedLM, PreTrainedTokenizerBase, set_seed

from mechfourier.core.errors import InputError, check_choice
from mechfourier.core.files import PathLike
from mechfourier.core.result import Result, provenance
from mechfourier.data.labelled_tasks import LabelledTask
from mechfourier.data.texts import stream_texts
from mechfourier.models import hub
from mechfourier.models.loading import load
from mechfourier.outliers.dimensions.damage import damage_trend
from mechfourier.outliers.dimensions.detection import find_outliers
from mechfourier.plots import charts
from mechfourier.training.classifiers import FineTuning
from mechfourier.training.masked_lm import MaskedDraws, MaskedTrainer
from mechfourier.training.recipes import changed, check_counts, check_rate
from mechfourier.training.removal import finetune_and_remove
from mechfourier.training.runs import Run, digest
from mechfourier.training.schemes import SCHEMES, Sequences, Splitter, spacy_sentences, write_streams
from mechfourier.training.trainer import trainer_arguments

_HELD_OUT_EVERY = 20
_HELD_OUT_TEXTS = 256
_SPLITTER_SAMPLE = 64

Corpus = PathLike | Iterable[str]


@dataclass(frozen=True)
class Pretraining:
    """Everything that decides a pre-training run, apart from its corpus and scheme.

    Attributes:
        layers: The number of blocks.
        width: The hidden size. Heads are 64 wide, and MLPs four times this.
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

    def __post_init__(self) -> None:
        check_counts(self, layers=1, width=1, length=8, batch_size=1, steps=1, warmup_steps=0)
        check_counts(self, vocab_size=16, checkpoint_steps=1, seed=0)
        check_rate("learning_rate", self.learning_rate)
        if self.width > 64 and self.width % 64:
            raise InputError(f"width={self.width} must be a multiple of 64, the width of a head.")


PRETRAINING_PRESETS = {
    "bert-medium": Pretraining(),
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


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class SchemeComparison(Result):
    """For each `scheme` and what is `removed`: held-out masked-LM `loss`, `damage`, and any fine-tuned `score`.

    The dimensions are a model's outliers, or its two most damaging if it has none; `outlier` says which.

    Attributes:
        curves: Each scheme's training loss by step.
    """

    title = "Pre-training schemes"

    curves: pd.DataFrame

    def summary(self) -> str:
        sentences = []
        for scheme, rows in self.table.groupby("scheme", sort=False):
            outliers = ", ".join(rows["removed"][rows["outlier"]]) or "none"
            sentences.append(f"{scheme}: loss {rows['loss'].iloc[0]:.2f}, outliers {outliers}.")
        return " ".join(sentences)

    def figure(self) -> Figure:
        table, labels = self.table[self.table["removed"] != "none"], {"damage": "rise in masked-LM loss"}
        figure = charts.chart("bar", table, "removed", "damage", facet="scheme", labels=labels, title=self.title)
        return figure.update_xaxes(matches=None)

    def figures(self) -> list[Figure]:
        return [self.figure(), self.curve_figure()]

    def curve_figure(self) -> Figure:
        """The training losses. SENTENCE_FREQ's is higher because its targets are noisier."""
        return charts.chart("line", self.curves, "step", "train_loss", color="scheme", title="Pre-training loss")


def pretrain(
    corpus: PathLike | Iterable[str],
    out: PathLike,
    *,
    preset: str = "small",
    schemes: Sequence[str] = SCHEMES,
    task: LabelledTask | None = None,
    finetuning: FineTuning | None = None,
    splitter: Splitter | None = None,
    device: str | None = None,
    force: bool = False,
    **settings: Any,
) -> SchemeComparison:
    """Pre-train a BERT under each scheme, find each one's outliers, and compare them. Running it again resumes.

    Each model, with its checkpoints, is in `out/<scheme>`. Every twentieth text, up to 256 of them, is held out.

    Args:
        corpus: A text file or folder of any size, a `datasets` object, or a list. It is streamed more than once.
        out: The run's folder.
        preset: The size of the model and of the run: "small", or the paper's "bert-medium".
        schemes: The ways to make sequences from the corpus, of which each trains one model: any of "SENTENCE", "CHUNK"
            and "SENTENCE_FREQ".
        task: Also fine-tune each model on this task (the paper's is MNLI), and remove the same dimensions.
        finetuning: A `FineTuning` that says how to fine-tune on `task`.
        splitter: A function from a text to its sentences. By default, spaCy's sentencizer.
        device: "cpu" keeps the work off the GPU. By default, a GPU is used if there is one.
        force: Discard an earlier run in `out`. Other files there are kept.
        **settings: Changes to the preset: the fields of `Pretraining`.
    """
    check_choice("preset", preset, PRETRAINING_PRESETS)
    recipe = changed(PRETRAINING_PRESETS[preset], settings)
    schemes = [schemes] if isinstance(schemes, str) else list(schemes)
    if not schemes:
        raise InputError(f"schemes= is empty. Choose from {', '.join(SCHEMES)}.")
    for scheme in schemes:
        check_choice("schemes", scheme, SCHEMES)
    if isinstance(corpus, Iterator):
        raise InputError("The corpus is read more than once, so it cannot be a generator. Write it to a file first.")
    split, style = splitter or spacy_sentences(), hub.load_preprocessor(recipe.tokenizer)
    if None in (style.cls_token_id, style.sep_token_id, style.mask_token_id):
        raise InputError(f"tokenizer={recipe.tokenizer!r} lacks a [CLS], [SEP] or [MASK] token. Use one like BERT's.")
    held_out = list(islice(_part(corpus, held_out=True), _HELD_OUT_TEXTS))
    if not held_out:
        raise InputError(f"Every {_HELD_OUT_EVERY}th text is held out, so the corpus needs at least that many.")
    run = Run(
        out,
        asdict(recipe) | {"corpus": digest(stream_texts(corpus)), "own_splitter": bool(splitter)},
        inputs={"splitter=": digest(list(split(text)) for text in islice(stream_texts(corpus), _SPLITTER_SAMPLE))},
        sources=[recipe.tokenizer],
        force=force,
        device=device,
    )
    data = run.folder / "corpus"
    sizes = run.step("corpus", partial(_tokenize, run, data, corpus, recipe, style, split))
    if sizes is not None and sizes != _stream_sizes(data):
        raise InputError(f"The token files in {data} are damaged. Restore them, or start over with --force.")
    tokenizer = hub.load_preprocessor(str(data))
    sequences = {
        scheme: Sequences(data, scheme, tokenizer, recipe.length, recipe.threshold, recipe.seed) for scheme in schemes
    }
    curves, tables, notes = [], [], []
    for scheme in schemes:
        folder = run.folder / scheme
        curve = run.step(f"train {scheme}", partial(_train, run, folder, recipe, sequences[scheme], tokenizer, device))
        found = run.step(f"remove {scheme}", partial(_outliers, folder, held_out, recipe, device))
        table = pd.DataFrame(found["rows"])
        if task is not None:
            scored = finetune_and_remove(
                folder,
                task,
                run.folder / f"{scheme}-finetuned",
                dims=found["dims"],
                seeds=recipe.seed,
                settings=finetuning,
                draws=0,
                device=device,
            )
            first = scored.table.drop_duplicates("removed")
            table = table.merge(first[["removed", "task", "metric", "score", "score_low", "score_high"]], on="removed")
            notes += scored.notes
        table.insert(0, "scheme", scheme)
        tables.append(table)
        curves.append(pd.DataFrame(curve).assign(scheme=scheme))
    return SchemeComparison(
        table=pd.concat(tables, ignore_index=True),
        curves=pd.concat(curves, ignore_index=True),
        provenance=provenance(**asdict(replace(recipe, vocab_size=len(tokenizer))), held_out=len(held_out)),
        notes=list(dict.fromkeys(notes)),
    )


def _part(corpus: Corpus, *, held_out: bool) -> Iterator[str]:
    """The texts that are held out, or those that are trained on."""
    for count, text in enumerate(stream_texts(corpus), start=1):
        is_held_out = count % _HELD_OUT_EVERY == 0 and count <= _HELD_OUT_EVERY * _HELD_OUT_TEXTS
        if is_held_out == held_out:
            yield text


def _tokenize(
    run: Run, folder: Path, corpus: Corpus, recipe: Pretraining, style: PreTrainedTokenizerBase, split: Splitter
) -> dict[str, int]:
    """Write the tokenizer and the corpus's token files, and return the sizes of those."""
    if run.state.is_main_process:
        tokenizer = style
        if recipe.vocab_size:
            # Without a limit, the alphabet alone would outgrow a small vocabulary.
            alphabet = max(1, (recipe.vocab_size - len(style.all_special_ids)) // 2)
            tokenizer = style.train_new_from_iterator(
                _part(corpus, held_out=False), recipe.vocab_size, limit_alphabet=alphabet, show_progress=False
            )
        tokenizer.save_pretrained(folder)
        write_streams(_part(corpus, held_out=False), tokenizer, split, folder)
    run.state.wait_for_everyone()
    return _stream_sizes(folder)


def _stream_sizes(folder: Path) -> dict[str, int]:
    paths = (folder / "sentences.bin", folder / "plain.bin")
    return {path.name: path.stat().st_size for path in paths if path.exists()}


def _train(
    run: Run,
    folder: Path,
    recipe: Pretraining,
    sequences: Sequences,
    tokenizer: PreTrainedTokenizerBase,
    device: str | None,
) -> list[dict[str, float]]:
    config = BertConfig(
        vocab_size=len(tokenizer),
        hidden_size=recipe.width,
        num_hidden_layers=recipe.layers,
        num_attention_heads=max(1, recipe.width // 64),
        intermediate_size=4 * recipe.width,
        max_position_embeddings=recipe.length,
        pad_token_id=tokenizer.pad_token_id,
    )
    arguments = trainer_arguments(
        folder,
        batch_size=recipe.batch_size,
        device=device,
        max_steps=recipe.steps,
        learning_rate=recipe.learning_rate,
        warmup_steps=recipe.warmup_steps,
        weight_decay=0.01,
        save_steps=recipe.checkpoint_steps,
        logging_steps=max(1, recipe.checkpoint_steps // 4),
        train_sampling_strategy="sequential",  # The draws are random already.
        seed=recipe.seed,
    )
    set_seed(recipe.seed)
    draws = MaskedDraws(sequences, tokenizer, recipe.steps * recipe.batch_size, recipe.seed)
    trainer = MaskedTrainer(
        model=BertForMaskedLM(config), args=arguments, train_dataset=draws, processing_class=tokenizer
    )
    trainer.fit()
    trainer.save_model()
    run.state.wait_for_everyone()
    return trainer.curve()


def _outliers(folder: Path, texts: list[str], recipe: Pretraining, device: str | None) -> dict[str, Any]:
    model = load(folder, device=device)
    found = find_outliers(model, texts, sample=128, max_tokens=recipe.length, seed=recipe.seed)
    dims = found.dims or found.table["dim"].head(2).tolist()
    table = damage_trend(model, texts, dims, seed=recipe.seed).drop(columns="method")
    table["outlier"] = table["removed"].isin([str(dim) for dim in found.dims])
    return {"dims": dims, "rows": table.to_dict("records")}

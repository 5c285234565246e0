"""Pre-training BERT from one initialisation under each scheme, and comparing the outliers that it grows."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
from plotly.graph_objects import Figure
from transformers import BertConfig, BertForMaskedLM, set_seed

from mechfourier.core.errors import InputError, check_choice, check_count
from mechfourier.core.files import PathLike
from mechfourier.core.result import Result, provenance
from mechfourier.data.labelled_tasks import LabelledTask
from mechfourier.data.texts import stream_texts
from mechfourier.models import hub
from mechfourier.models.loading import load
from mechfourier.outliers.dimensions.damage import dim_damage
from mechfourier.outliers.dimensions.detection import find_outliers
from mechfourier.plots import charts
from mechfourier.training.classifiers import FineTuning
from mechfourier.training.masked_lm import MaskedDraws, MaskedTrainer
from mechfourier.training.recipes import changed
from mechfourier.training.removal import finetune_and_remove
from mechfourier.training.runs import Run, curve_of, digest, fit, trainer_arguments
from mechfourier.training.schemes import SCHEMES, Sequences, Splitter, spacy_sentences, write_streams

_HELD_OUT_EVERY, _HELD_OUT_TEXTS = 20, 256


@dataclass(frozen=True)
class Pretraining:
    """Everything that decides a pre-training run, apart from its corpus and scheme.

    Attributes:
        layers: Blocks.
        width: The hidden size. Heads are 64 wide, and MLPs four times this.
        length: Tokens in a sequence.
        batch_size: Sequences in a step, over all processes.
        steps: Optimizer steps of AdamW, with linear warm-up and decay.
        learning_rate: The peak rate.
        warmup_steps: Steps of warm-up.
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
        for name in ("layers", "width", "batch_size", "steps", "checkpoint_steps"):
            check_count(name, getattr(self, name))
        check_count("length", self.length, 8)
        if self.vocab_size is not None:
            check_count("vocab_size", self.vocab_size, 16)
        if self.width > 64 and self.width % 64:
            raise InputError(f"width={self.width} must be a multiple of 64, the width of a head.")


PRETRAINING_PRESETS = {
    "bert-medium": Pretraining(),
    "small": Pretraining(4, 128, 64, 32, 1000, 1e-3, 100, vocab_size=8192, checkpoint_steps=200),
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
        return " ".join(
            f"{scheme}: loss {rows['loss'].iloc[0]:.2f}, "
            f"outliers {', '.join(rows['removed'][rows['outlier']]) or 'none'}."
            for scheme, rows in self.table.groupby("scheme", sort=False)
        )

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
        preset: "small", or the paper's "bert-medium".
        schemes: Any of SENTENCE, CHUNK and SENTENCE_FREQ.
        task: Also fine-tune each model on this task (the paper's is MNLI), and remove the same dimensions.
        finetuning: How to do that.
        splitter: From a text to its sentences. By default, spaCy's sentencizer.
        device: Where to run.
        force: Discard an earlier run in `out`.
        **settings: Changes to the preset: the fields of `Pretraining`.
    """
    recipe: Pretraining = changed(PRETRAINING_PRESETS, preset, settings)
    schemes = [schemes] if isinstance(schemes, str) else list(schemes)
    for scheme in schemes or [""]:
        check_choice("schemes", scheme, SCHEMES)
    if isinstance(corpus, Iterator):
        raise InputError("The corpus is read more than once, so it cannot be a generator. Write it to a file first.")
    split, style = splitter or spacy_sentences(), hub.load_preprocessor(recipe.tokenizer)
    if None in (style.cls_token_id, style.sep_token_id, style.mask_token_id):
        raise InputError(f"tokenizer={recipe.tokenizer!r} lacks a [CLS], [SEP] or [MASK] token. Use one like BERT's.")
    run = Run(
        out,
        asdict(recipe) | {"corpus": digest(stream_texts(corpus)), "own_splitter": bool(splitter)},
        force=force,
        device=device,
    )
    data = run.folder / "corpus"

    def tokenize() -> None:
        if run.state.is_main_process:
            tokenizer = style
            if recipe.vocab_size:
                # Without a limit, the alphabet alone would outgrow a small vocabulary.
                alphabet = {
                    "limit_alphabet": max(1, (recipe.vocab_size - len(style.all_special_ids)) // 2),
                    "show_progress": False,
                }
                tokenizer = style.train_new_from_iterator(_part(corpus, held_out=False), recipe.vocab_size, **alphabet)
            tokenizer.save_pretrained(data)
            write_streams(_part(corpus, held_out=False), tokenizer, split, data)

    run.step("corpus", tokenize)
    tokenizer = hub.load_preprocessor(str(data))
    sequences = {
        scheme: Sequences(data, scheme, tokenizer, recipe.length, recipe.threshold, recipe.seed) for scheme in schemes
    }
    held_out = list(islice(_part(corpus, held_out=True), _HELD_OUT_TEXTS))
    curves, tables, notes = [], [], []
    for scheme in schemes:
        folder = run.folder / scheme
        curve = run.step(f"train {scheme}", lambda: _train(run, folder, recipe, sequences[scheme], tokenizer, device))  # noqa: B023
        found = run.step(f"remove {scheme}", lambda: _outliers(load(folder, device=device), held_out, recipe))  # noqa: B023
        table = pd.DataFrame(found["rows"])
        if task is not None:
            options: Any = {"dims": found["dims"], "seeds": recipe.seed, "settings": finetuning, "device": device}
            scored = finetune_and_remove(folder, task, run.folder / f"{scheme}-finetuned", **options)
            first = scored.table.drop_duplicates("removed")
            table = table.merge(first[["removed", "task", "metric", "score", "score_low", "score_high"]], on="removed")
            notes += scored.notes
        tables.append(table.assign(scheme=scheme)[["scheme", *table.columns]])
        curves.append(pd.DataFrame(curve).assign(scheme=scheme))
    return SchemeComparison(
        table=pd.concat(tables, ignore_index=True),
        curves=pd.concat(curves, ignore_index=True),
        provenance=provenance(**asdict(replace(recipe, vocab_size=len(tokenizer))), held_out=len(held_out)),
        notes=list(dict.fromkeys(notes)),
    )


def _part(corpus: PathLike | Iterable[str], *, held_out: bool) -> Iterator[str]:
    for index, text in enumerate(stream_texts(corpus)):
        if held_out == (index % _HELD_OUT_EVERY == _HELD_OUT_EVERY - 1 and index < _HELD_OUT_EVERY * _HELD_OUT_TEXTS):
            yield text


def _train(
    run: Run, folder: Path, recipe: Pretraining, sequences: Sequences, tokenizer: Any, device: str | None
) -> list[dict]:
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
    fit(trainer)
    trainer.save_model()
    run.state.wait_for_everyone()
    return curve_of(trainer)


def _outliers(model: Any, texts: list[str], recipe: Pretraining) -> dict[str, Any]:
    found = find_outliers(model, texts, sample=128, max_tokens=recipe.length, seed=recipe.seed)
    dims = found.dims or found.table["dim"].head(2).tolist()
    table = dim_damage(model, texts, dims, seed=recipe.seed).table.drop(columns="method")
    return {"dims": dims, "rows": table.assign(outlier=table["removed"].isin(map(str, found.dims))).to_dict("records")}

"""Pre-training BERT from one initialisation under each scheme, and comparing the outliers that it grows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from transformers import BertConfig, BertForMaskedLM, PreTrainedTokenizerBase, set_seed

from mechfourier.core.errors import InputError, check_choice
from mechfourier.core.files import PathLike, atomic
from mechfourier.core.result import provenance
from mechfourier.data.labelled_tasks import LabelledTask
from mechfourier.data.run_record import checkpoints_in, step_of
from mechfourier.data.texts import stream_texts
from mechfourier.models import hub
from mechfourier.models.series import Entry
from mechfourier.outliers.dimensions.damage import damage_trend
from mechfourier.outliers.dimensions.detection import find_outliers
from mechfourier.study import Study
from mechfourier.training.classifiers import FineTuning
from mechfourier.training.masked_lm import MaskedDraws, MaskedTrainer
from mechfourier.training.pretraining_recipes import PRETRAINING_PRESETS, Pretraining
from mechfourier.training.recipes import changed
from mechfourier.training.removal import finetune_and_remove
from mechfourier.training.removal_table import with_scores
from mechfourier.training.runs import Run, digest
from mechfourier.training.scheme_comparison import SchemeComparison, at_equal_gain
from mechfourier.training.schemes import SCHEMES, Sequences, Splitter, spacy_sentences, write_streams
from mechfourier.training.trainer import trainer_arguments
from mechfourier.training.watching import unigram_losses, watch

_HELD_OUT_EVERY = 20
_HELD_OUT_TEXTS = 256
_SPLITTER_SAMPLE = 64
_FEWEST_PIECES = 128
_SEARCHED_TOKENS, _WATCHED_TOKENS = 2**13, 2**15

Corpus = PathLike | Iterable[str]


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

    Each model, with its checkpoints, is in `out/<scheme>`. Every twentieth text, up to 256 of them, is held out, and
    written to `out/corpus/held-out.txt` for `emergence`. Each checkpoint's loss and early signs are measured on
    those.

    Args:
        corpus: A text file or folder of any size, a `datasets` object, or a list. It is streamed more than once.
        out: The run's folder.
        preset: The size of the model and of the run: "narrow", which learns to use context in a few minutes, "small",
            or the paper's "bert-medium".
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
        defaults=asdict(Pretraining()),
        inputs={"splitter=": digest(list(split(text)) for text in islice(stream_texts(corpus), _SPLITTER_SAMPLE))},
        tokenizer=recipe.tokenizer,
        force=force,
        device=device,
    )
    data = run.folder / "corpus"
    sizes = run.step("corpus", partial(_tokenize, run, data, corpus, recipe, style, split))
    if sizes is not None and sizes != _stream_sizes(data):
        raise InputError(f"The token files in {data} are damaged. Restore them, or start over with --force.")
    tokenizer = hub.load_preprocessor(str(data))
    if set(chain(*tokenizer(held_out, verbose=False)["input_ids"])) <= set(tokenizer.all_special_ids):
        raise InputError("The held-out texts hold no token of the vocabulary. Use a tokenizer that fits them.")
    sequences = {scheme: Sequences(data, scheme, tokenizer, recipe) for scheme in schemes}
    if run.state.is_main_process:
        with atomic(data / "held-out.txt") as scratch:
            scratch.write_text("".join(f"{' '.join(text.splitlines())}\n" for text in held_out), encoding="utf-8")

    def measured(name: str, scheme: str, step: int, measure: Callable[[Any], Any]) -> Any:
        """What `measure` makes of a scheme's model at one step. The model is loaded only if that is left to do."""
        source: Any = run.folder / scheme
        if step < recipe.steps:
            name = f"{name} at step {step}"
            source = source / f"checkpoint-{step}" if step else _initial_model(recipe, tokenizer)
        return run.step(name, partial(Entry(name, source).use, measure, device, tokenizer))

    def outliers(scheme: str, step: int) -> dict[str, Any]:
        return measured(f"remove {scheme}", scheme, step, partial(_outliers, held_out, recipe))

    curves, signs, tables, notes = [], [], [], []
    for scheme in schemes:
        folder = run.folder / scheme
        unigram = unigram_losses(torch.from_numpy(sequences[scheme].counts()))
        log = run.step(f"train {scheme}", partial(_train, run, folder, recipe, sequences[scheme], tokenizer, device))
        losses = {row["step"]: row.get("train_loss") for row in log}
        for step in sorted({0, *map(step_of, checkpoints_in(folder)), recipe.steps}):
            seen = measured(f"watch {scheme}", scheme, step, partial(_watch, held_out, recipe, unigram))
            curves.append({"scheme": scheme, "step": step, "train_loss": losses.get(step)} | seen["learning"][0])
            signs += [{"scheme": scheme, "step": step} | row for row in seen["signs"]]
        found = outliers(scheme, recipe.steps)
        table = pd.DataFrame([{"scheme": scheme} | row for row in found["rows"]])
        if task is not None:
            options = {"dims": found["dims"], "seeds": recipe.seed, "settings": finetuning, "device": device}
            scored = finetune_and_remove(folder, task, run.folder / f"{scheme}-finetuned", controls=0, **options)
            table = with_scores(table, scored)
            notes += [f"{scheme}: {note}" for note in scored.notes]
        tables.append(table)
    progress = pd.DataFrame(curves)
    return SchemeComparison(
        table=pd.concat(tables, ignore_index=True),
        curves=progress.rename(columns={"loss": "validation_loss"}),
        signs=pd.DataFrame(signs),
        learning=progress[progress["step"] == recipe.steps].drop(columns=["step", "train_loss"]),
        matched=at_equal_gain(progress, outliers).assign(seed=recipe.seed),
        provenance=provenance(**asdict(replace(recipe, vocab_size=len(tokenizer))), held_out=len(held_out)),
        notes=notes,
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


def _initial_model(recipe: Pretraining, tokenizer: PreTrainedTokenizerBase) -> BertForMaskedLM:
    config = BertConfig(
        vocab_size=len(tokenizer),
        hidden_size=recipe.width,
        num_hidden_layers=recipe.layers,
        num_attention_heads=recipe.heads or max(1, recipe.width // 64),
        intermediate_size=4 * recipe.width,
        max_position_embeddings=recipe.length,
        hidden_dropout_prob=recipe.dropout,
        attention_probs_dropout_prob=recipe.dropout,
        pad_token_id=tokenizer.pad_token_id,
    )
    set_seed(recipe.seed)
    return BertForMaskedLM(config)


def _train(
    run: Run,
    folder: Path,
    recipe: Pretraining,
    sequences: Sequences,
    tokenizer: PreTrainedTokenizerBase,
    device: str | None,
) -> list[dict[str, float]]:
    """Train one model, and return its losses by step."""
    arguments = trainer_arguments(
        folder,
        batch_size=recipe.batch_size,
        device=device,
        max_steps=recipe.steps,
        learning_rate=recipe.learning_rate,
        warmup_steps=recipe.warmup_steps,
        adam_beta2=recipe.beta2,
        weight_decay=0.01,
        save_steps=recipe.checkpoint_steps,
        logging_steps=recipe.checkpoint_steps,
        train_sampling_strategy="sequential",  # The draws are random already.
        seed=recipe.seed,
    )
    model = _initial_model(recipe, tokenizer)
    draws = MaskedDraws(sequences, tokenizer, recipe.steps * recipe.batch_size, recipe.seed)
    trainer = MaskedTrainer(model=model, args=arguments, train_dataset=draws, processing_class=tokenizer)
    trainer.fit()
    trainer.save_model()
    run.state.wait_for_everyone()
    return trainer.curve()


def _watch(texts: list[str], recipe: Pretraining, unigram: torch.Tensor, model: Any) -> dict[str, Any]:
    pieces = max(_FEWEST_PIECES, _WATCHED_TOKENS // recipe.length)
    return watch(Study(model, texts, sample=pieces, max_tokens=recipe.length, seed=recipe.seed), unigram)


def _outliers(texts: list[str], recipe: Pretraining, model: Any) -> dict[str, Any]:
    pieces = max(_FEWEST_PIECES, _SEARCHED_TOKENS // recipe.length)
    found = find_outliers(model, texts, sample=pieces, max_tokens=recipe.length, seed=recipe.seed)
    dims = found.dims or found.table["dim"].head(2).tolist()
    table = damage_trend(model, texts, dims, seed=recipe.seed).drop(columns="method")
    table["outlier"] = table["removed"].isin([str(dim) for dim in found.dims])
    return {"dims": dims, "rows": table.to_dict("records")}

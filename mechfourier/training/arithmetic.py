"""Training a language model on arithmetic: the Fourier paper's four regimes, and a control."""

import math
import random
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal, overload

from torch import nn
from transformers import PreTrainedConfig, PreTrainedTokenizerBase, TrainingArguments, set_seed

from mechfourier.core.errors import InputError
from mechfourier.core.files import PathLike, atomic_files
from mechfourier.data.problems import Problems
from mechfourier.data.spelling import find_spelling
from mechfourier.data.tasks import Task, named_task, split_problems
from mechfourier.data.tokenizing import tokenize
from mechfourier.fourier.modular.progress import ModularProgress
from mechfourier.models import hub
from mechfourier.models.families import context_length, shares_prefixes
from mechfourier.models.loading import load
from mechfourier.study import Study
from mechfourier.training import narrow
from mechfourier.training.answer_trainer import AnswerCollator, AnswerTrainer, Example, mean_scores
from mechfourier.training.curves import LearningCurves, learning_curves
from mechfourier.training.grokking import grokking_recipe, train_until_grokked
from mechfourier.training.initial_models import initial_model
from mechfourier.training.muon import Muon
from mechfourier.training.recipes import GROKKING, Recipe, make_recipe
from mechfourier.training.runs import Run, digest
from mechfourier.training.trainer import trainer_arguments

_CURVE_PROBLEMS = 256
_LARGEST_TREE = 4096

Groups = list[list[int]]
"""The rows of the training problems, in the groups that enter a batch together."""


@overload
def train(
    out: PathLike, task: str | None = None, *, preset: Literal["grokking"], **settings: Any
) -> ModularProgress: ...


@overload
def train(
    out: PathLike, task: Task | Problems | str | None = None, *, preset: str = "lora", **settings: Any
) -> LearningCurves: ...


def train(
    out: PathLike,
    task: Task | Problems | str | None = None,
    *,
    preset: str = "lora",
    device: str | None = None,
    force: bool = False,
    **settings: Any,
) -> LearningCurves | ModularProgress:
    """Train a language model on arithmetic. `mf.load(out)` opens it, and running this again resumes it.

    Args:
        out: The run's folder.
        task: A task or its name, or your own problems, which are split 80/10/10. By default, the preset's.
        preset: One of `mf.training.PRESETS`, or "grokking". That one trains a small model without a tokenizer on
            modular arithmetic until it groks, and returns `mf.fourier.modular_progress` of the run.
        device: "cpu" keeps it off the GPU.
        force: Discard an earlier run in `out`. Other files there are kept.
        **settings: Changes to the preset: the fields of `mf.training.Recipe`, or of `mf.training.Grokking`.
    """
    if preset == GROKKING:
        return train_until_grokked(out, grokking_recipe(task, settings), device=device, force=force)
    recipe = make_recipe(preset, settings)
    if task is None:
        task = recipe.task
    if isinstance(task, str):
        task = named_task(task)
    elif isinstance(task, Problems):
        task = split_problems(task)
    _train(task, recipe, out, device, force)
    return learning_curves(out)


def _train(task: Task, recipe: Recipe, out: PathLike, device: str | None, force: bool) -> None:
    config, tokenizer = _decoder_config(recipe.model), hub.load_preprocessor(recipe.model)
    if (tokenizer.pad_token_id or 0) >= config.vocab_size:
        # The Trainer writes this id into the config, and a model that has no row for it could not be loaded again.
        tokenizer.pad_token = tokenizer.eos_token
    context, number_ids = context_length(config), find_spelling(tokenizer).token_ids
    if recipe.width is not None:
        context, tokenizer = narrow.CONTEXT, narrow.number_tokenizer(len(number_ids))
        if recipe.regime != "scratch":
            narrow.check_width(recipe.width, len(number_ids), config.hidden_size)
        for split in (task.train, task.validation, task.test):
            narrow.check_readable(split, tokenizer)
    prepend_bos = hub.prepends_bos(tokenizer) if recipe.prepend_bos is None else recipe.prepend_bos

    is_rephrased = recipe.group_size > 1 and _may_rephrase(task)
    problems, groups = _rephrased(task, recipe) if is_rephrased else _as_given(task.train)
    training, validation, _ = _examples([problems, task.validation, task.test], tokenizer, prepend_bos, context)

    run = Run(
        out,
        _settings(task, recipe, is_rephrased),
        defaults=asdict(Recipe()),
        models=[recipe.model],
        force=force,
        device=device,
    )
    if "scores" in run.record:
        return
    run.update(prepend_bos=prepend_bos)

    set_seed(recipe.seed)
    if recipe.width is None:
        model = initial_model(recipe, config, number_ids)
        longest = max(len(prompt) + len(answer) for prompt, answer in (*training, *validation))
        packs = shares_prefixes(config, longest) and longest * recipe.batch_size <= _LARGEST_TREE
    else:
        model = narrow.narrow_adder(recipe, recipe.width, number_ids)
        packs = False  # Rows of three tokens share too little to pay for attention over a whole tree.
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = Muon(trainable, recipe.learning_rate) if recipe.optimizer == "muon" else None
    trainer = AnswerTrainer(
        model=model,
        args=_arguments(recipe, groups, run.folder, device),
        data_collator=AnswerCollator(packs, trainable[0].dtype),
        train_dataset=[[training[row] for row in group] for group in groups],
        eval_dataset=[[example] for example in sorted(validation[:_CURVE_PROBLEMS])],  # Neighbours share prefixes.
        processing_class=None if recipe.regime == "lora" else tokenizer,
        compute_metrics=mean_scores,
        optimizers=(optimizer, None),
        keep_checkpoints=recipe.keep_checkpoints,
    )
    trainer.fit()
    if run.state.is_main_process:
        _save(model.half() if recipe.half else model, trainer.processing_class, run.folder)
    run.update(curve=trainer.curve())

    saved = load(run.folder, device=trainer.args.device)
    run.update(scores={"validation": _score(saved, task.validation), "test": _score(saved, task.test)})


def _decoder_config(name: str) -> PreTrainedConfig:
    if hub.resolve(name).adapter:
        raise InputError(f"model={name!r} is an adapter. Training starts from a whole model.")
    config = hub.load_config(name)
    if config.architectures and not any(kind.endswith(("CausalLM", "LMHeadModel")) for kind in config.architectures):
        raise InputError(f"model={name!r} is a {config.architectures[0]}, but arithmetic needs a decoder.")
    return config


def _settings(task: Task, recipe: Recipe, is_rephrased: bool) -> dict[str, Any]:
    settings = asdict(recipe) | {"task": task.name, "problems": fingerprint(task)}
    # Such a task looks like one that is rephrased, and a record without this entry is of a run that took it for one.
    if recipe.group_size > 1 and not is_rephrased and len(_pairs(task)) == len(task.train):
        settings["rephrased"] = False
    return settings


def fingerprint(task: Task) -> str:
    """A digest of the three splits. An unset digit is left out, so that the digest of a saved run stays the same."""

    def described(split: Problems) -> dict[str, object]:
        always = {key: getattr(split, key) for key in ("prompts", "answers", "examples", "chat_reply")}
        return always if split.digit is None else always | {"digit": split.digit}

    return digest([[described(split) for split in (task.train, task.validation, task.test)]])


def _pairs(task: Task) -> set[frozenset[int]]:
    return {frozenset((a, b)) for a, b, _ in task.train_facts}


def _may_rephrase(task: Task) -> bool:
    """Whether the task's facts are exactly its training split, and none of their phrasings is held out."""
    is_plain = task.train == Problems(task.train.prompts, task.train.answers)  # It has no examples or chat markup.
    pairs = _pairs(task)
    if not is_plain or len(pairs) != len(task.train):
        return False
    pair_of = {
        (template.format(a=a, b=b), answer): frozenset((a, b))
        for template in task.templates
        for a, b, answer in task.train_facts
    }
    if {pair_of.get(problem) for problem in task.train} != pairs:
        return False
    return not any(problem in pair_of for problem in (*task.validation, *task.test))


def _as_given(problems: Problems) -> tuple[Problems, Groups]:
    return problems, [[row] for row in range(len(problems))]


def _rephrased(task: Task, recipe: Recipe) -> tuple[Problems, Groups]:
    """Every phrasing and order of the training pairs, grouped by template and first operand."""
    facts, rng = list(task.train_facts), random.Random(recipe.seed)
    prompts: list[str] = []
    answers: list[int] = []
    by_prefix = defaultdict(list)
    for template in task.templates:
        rng.shuffle(facts)
        for a, b, answer in facts:
            by_prefix[template, a].append(len(prompts))
            prompts.append(template.format(a=a, b=b))
            answers.append(answer)
    size = recipe.group_size
    groups = [rows[start : start + size] for rows in by_prefix.values() for start in range(0, len(rows), size)]
    return Problems(prompts, answers), groups


def _examples(
    splits: list[Problems], tokenizer: PreTrainedTokenizerBase, prepend_bos: bool, context: int
) -> list[list[Example]]:
    """The tokens of each split, as scoring cuts them. The training split comes first."""
    tokenized = [tokenize(split, tokenizer, prepend_bos, context) for split in splits]
    # A model that writes answers in pieces must also learn where they end.
    in_pieces = any(len(answer) > 1 for answer in tokenized[0].answers)
    ending = [tokenizer.eos_token_id] if in_pieces else []
    return [
        [(prompt, answer + ending) for prompt, answer in zip(split.rows, split.answers, strict=True)]
        for split in tokenized
    ]


def _arguments(recipe: Recipe, groups: Groups, folder: Path, device: str | None) -> TrainingArguments:
    groups_per_step = recipe.batch_size // max(map(len, groups))
    steps = recipe.steps or (recipe.epochs or 1) * math.ceil(len(groups) / groups_per_step)
    decay_steps = min(round(recipe.decay_share * steps), max(0, steps - recipe.warmup_steps))
    return trainer_arguments(
        folder,
        batch_size=groups_per_step,
        device=device,
        per_device_eval_batch_size=32,
        max_steps=steps,
        learning_rate=recipe.learning_rate,
        weight_decay=recipe.weight_decay,
        adam_beta2=recipe.beta2,
        warmup_steps=recipe.warmup_steps,
        lr_scheduler_type="warmup_stable_decay",
        lr_scheduler_kwargs={"num_decay_steps": decay_steps, "decay_type": recipe.decay},
        eval_strategy="steps",
        eval_steps=recipe.checkpoint_steps,
        logging_steps=recipe.checkpoint_steps,
        save_steps=recipe.checkpoint_steps,
        seed=recipe.seed,
        label_names=["labels"],
    )


def _score(model: Any, problems: Problems) -> dict[str, float]:
    score = Study(model, problems).evaluate()
    return {"problems": len(problems), "accuracy": score.accuracy, "loss": score.loss}


def _save(model: nn.Module, tokenizer: PreTrainedTokenizerBase | None, folder: Path) -> None:
    """Save by way of a scratch folder, since PEFT writes a blank model card into any README.md that it finds."""
    with atomic_files(folder) as scratch:
        for part in (model,) if tokenizer is None else (model, tokenizer):
            part.save_pretrained(scratch)  # type: ignore[operator]
        (scratch / "README.md").unlink(missing_ok=True)

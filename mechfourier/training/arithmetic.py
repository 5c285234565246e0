"""Training a language model on arithmetic, in the Fourier paper's four regimes."""

import random
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, set_seed
from transformers.pytorch_utils import Conv1D

from mechfourier.core.errors import InputError
from mechfourier.core.files import PathLike
from mechfourier.data.problems import Problems
from mechfourier.data.tasks import Task, named_task, split_problems
from mechfourier.data.tokenizing import tokenize
from mechfourier.models import hub
from mechfourier.models.families import context_length, shares_prefixes
from mechfourier.training.answer_trainer import AnswerCollator, AnswerTrainer, Example
from mechfourier.training.curves import LearningCurves, learning_curves
from mechfourier.training.muon import Muon
from mechfourier.training.recipes import Recipe, make_recipe
from mechfourier.training.runs import Run, curve_of, digest, fit, trainer_arguments

_CURVE_PROBLEMS = 256
_LARGEST_TREE = 4096


def train(
    out: PathLike,
    task: Task | Problems | str | None = None,
    *,
    preset: str = "lora",
    device: str | None = None,
    force: bool = False,
    **settings: Any,
) -> LearningCurves:
    """Train a language model on arithmetic. `mf.load(out)` opens it, and running this again resumes it.

    Args:
        out: The run's folder.
        task: A task or its name, or your own problems, which are split 80/10/10. By default, the preset's.
        preset: One of `mf.training.PRESETS`.
        device: "cpu" keeps it off the GPU.
        force: Discard an earlier run in `out`.
        **settings: Changes to the preset: the fields of `mf.training.Recipe`.
    """
    recipe = make_recipe(preset, settings)
    chosen = recipe.task if task is None else task
    chosen = named_task(chosen) if isinstance(chosen, str) else chosen
    out = Path(out).expanduser()
    _train(split_problems(chosen) if isinstance(chosen, Problems) else chosen, recipe, out, device, force)
    return learning_curves(out)


def _train(task: Task, recipe: Recipe, out: PathLike, device: str | None, force: bool) -> None:
    if hub.resolve(recipe.model).adapter:
        raise InputError(f"model={recipe.model!r} is an adapter. Training starts from a whole model.")
    config, tokenizer = hub.load_config(recipe.model), hub.load_preprocessor(recipe.model)
    if not any(name.endswith(("CausalLM", "LMHeadModel")) for name in config.architectures or ["CausalLM"]):
        raise InputError(f"model={recipe.model!r} is a {config.architectures[0]}, but arithmetic needs a decoder.")
    prepend_bos = hub.prepends_bos(tokenizer) if recipe.prepend_bos is None else recipe.prepend_bos

    def examples(problems: Problems) -> list[Example]:
        found = tokenize(problems, tokenizer, prepend_bos, context_length(config))
        return list(zip(found.rows, found.answers, strict=True))

    problems, groups = _grouped(task, recipe)
    training, validation, test = map(examples, (problems, task.validation, task.test))
    if any(len(answer) > 1 for _, answer in training):
        # A model that writes answers in pieces must also learn where they end.
        training, validation, test = (
            [(prompt, [*answer, tokenizer.eos_token_id]) for prompt, answer in split]
            for split in (training, validation, test)
        )

    run = Run(out, asdict(recipe) | {"task": task.name, "problems": fingerprint(task)}, force=force, device=device)
    if "scores" in run.record:
        return
    longest = max(len(prompt) + len(answer) for split in (training, validation, test) for prompt, answer in split)
    packs = shares_prefixes(config, longest) and longest * recipe.batch_size <= _LARGEST_TREE
    run.update(prepend_bos=prepend_bos)
    set_seed(recipe.seed)
    model = _build_model(recipe, config)
    group_size = max(map(len, groups))
    arguments = trainer_arguments(
        run.folder,
        batch_size=recipe.batch_size // group_size,
        device=device,
        per_device_eval_batch_size=32,
        max_steps=recipe.steps or -1,
        num_train_epochs=recipe.epochs or 1,
        learning_rate=recipe.learning_rate,
        warmup_steps=recipe.warmup_steps,
        eval_strategy="steps",
        eval_steps=recipe.checkpoint_steps,
        logging_steps=recipe.checkpoint_steps,
        save_steps=recipe.checkpoint_steps,
        save_total_limit=recipe.keep_checkpoints,
        seed=recipe.seed,
        label_names=["labels"],
        **_schedule(recipe, len(groups) * group_size),
    )
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    trainer = AnswerTrainer(
        model=model,
        args=arguments,
        data_collator=AnswerCollator(packs, model.dtype),
        train_dataset=[[training[row] for row in group] for group in groups],
        eval_dataset=_singly(validation[:_CURVE_PROBLEMS]),
        processing_class=None if recipe.regime == "lora" else tokenizer,
        optimizers=(Muon(trainable, recipe.learning_rate) if recipe.optimizer == "muon" else None, None),
    )
    fit(trainer)
    curve = curve_of(trainer)

    if recipe.half:
        for weight in trainable:
            weight.data = weight.data.half().to(weight.dtype)
    scores = {}
    for name, split in (("validation", validation), ("test", test)):
        metrics = trainer.evaluate(_singly(split))
        scores[name] = {"problems": len(split), "accuracy": metrics["eval_accuracy"], "loss": metrics["eval_loss"]}
    if run.state.is_main_process:
        (model.half() if recipe.half else model).save_pretrained(run.folder)
        if recipe.regime != "lora":
            tokenizer.save_pretrained(run.folder)
    run.update(curve=curve, scores=scores)


def fingerprint(task: Task) -> str:
    keys, splits = ("prompts", "answers", "examples", "chat_reply"), (task.train, task.validation, task.test)
    return digest([[{key: getattr(split, key) for key in keys} for split in splits]])


def _grouped(task: Task, recipe: Recipe) -> tuple[Problems, list[list[int]]]:
    """The training problems, and which of them enter a batch together."""
    pairs = {frozenset(fact[:2]) for fact in task.train_facts}
    if recipe.group_size == 1 or len(pairs) != len(task.train):  # The facts no longer describe a changed split.
        return task.train, [[row] for row in range(len(task.train))]
    facts = list(task.train_facts)
    rng = random.Random(recipe.seed)
    prompts, answers, sharing = list[str](), [], defaultdict(list)
    for template in task.templates:
        rng.shuffle(facts)
        for a, b, answer in facts:
            sharing[template, a].append(len(prompts))
            prompts.append(template.format(a=a, b=b))
            answers.append(answer)
    size = recipe.group_size
    groups = [rows[start : start + size] for rows in sharing.values() for start in range(0, len(rows), size)]
    return Problems(prompts, answers), groups


def _singly(examples: list[Example]) -> list[list[Example]]:
    return [[example] for example in sorted(examples)]  # Sorted, so that neighbours share prefixes.


def _build_model(recipe: Recipe, config: Any) -> Any:
    if not recipe.dropout:
        config.update({key: 0.0 for key, value in config.to_dict().items() if "drop" in key and type(value) is float})
    if getattr(config, "activation_function", None) == "gelu_new":
        config.activation_function = "gelu_pytorch_tanh"  # The same function in one kernel.

    def pretrained(**options: Any) -> Any:
        # An adapter remembers its base by this name, so a folder's must hold from anywhere.
        name = str(Path(recipe.model).resolve()) if Path(recipe.model).is_dir() else recipe.model
        return hub.from_pretrained(AutoModelForCausalLM, name, dtype=torch.float32, **options)

    if recipe.regime == "full":
        return pretrained(config=config)
    if recipe.regime == "lora":
        model = pretrained(config=config)
        lora = LoraConfig(
            task_type="CAUSAL_LM",
            r=recipe.rank,
            lora_alpha=recipe.rank,
            target_modules="all-linear",
            fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        )
        return get_peft_model(model, lora)
    if recipe.layers:
        config.num_hidden_layers = recipe.layers
        if kinds := getattr(config, "layer_types", None):
            config.layer_types = (kinds * recipe.layers)[: recipe.layers]
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    if recipe.regime == "frozen-embeddings":
        embeddings = model.get_input_embeddings()
        embeddings.load_state_dict(pretrained().get_input_embeddings().state_dict())
        embeddings.requires_grad_(False)
    return model


def _schedule(recipe: Recipe, problems: int) -> dict[str, Any]:
    steps = recipe.steps or (recipe.epochs or 1) * -(-problems // recipe.batch_size)
    decay = max(0, min(round(recipe.decay_share * steps), steps - recipe.warmup_steps))
    return {
        "lr_scheduler_type": "warmup_stable_decay",
        "lr_scheduler_kwargs": {"num_decay_steps": decay, "decay_type": "linear"},
    }

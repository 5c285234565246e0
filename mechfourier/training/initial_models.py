"""The model that an arithmetic run starts from, in each regime."""

from collections.abc import Sequence
from pathlib import Path

import torch
from jaxtyping import Float
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from mechfourier.models import hub
from mechfourier.training.recipes import Recipe


def initial_model(recipe: Recipe, config: PreTrainedConfig, number_ids: Sequence[int]) -> nn.Module:
    """A model of `recipe.model`'s architecture, in which only what the regime trains has a gradient.

    Args:
        recipe: The run's settings.
        config: The configuration of `recipe.model`, which this changes to suit the recipe.
        number_ids: The tokens of the numbers, whose rows the regime "shuffled-embeddings" shuffles.
    """
    if not recipe.dropout:
        rates = [key for key, value in config.to_dict().items() if "drop" in key and isinstance(value, float)]
        config.update(dict.fromkeys(rates, 0.0))
    if getattr(config, "activation_function", None) == "gelu_new":
        config.activation_function = "gelu_pytorch_tanh"  # The same function in one kernel.

    if recipe.regime == "full":
        return _pretrained(recipe.model, config)
    if recipe.regime == "lora":
        return _with_lora(_pretrained(recipe.model, config), recipe.rank)
    if recipe.layers:
        config.num_hidden_layers = recipe.layers
        if kinds := getattr(config, "layer_types", None):
            config.layer_types = [kinds[layer % len(kinds)] for layer in range(recipe.layers)]
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    if recipe.regime != "scratch":
        weight = model.get_input_embeddings().weight.requires_grad_(False)
        weight.copy_(pretrained_embeddings(recipe.model))
        if recipe.regime == "shuffled-embeddings":
            weight[list(number_ids)] = shuffled(weight[list(number_ids)], recipe.seed)
    return model


def pretrained_embeddings(name: str) -> Float[Tensor, "token width"]:
    return _pretrained(name).get_input_embeddings().weight.detach()


def shuffled(rows: Float[Tensor, "number width"], seed: int) -> Float[Tensor, "number width"]:
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))]


def _pretrained(name: str, config: PreTrainedConfig | None = None) -> PreTrainedModel:
    if Path(name).is_dir():
        name = str(Path(name).resolve())  # An adapter remembers its base by this name, so it must hold from anywhere.
    return hub.from_pretrained(AutoModelForCausalLM, name, config=config, dtype=torch.float32)


def _with_lora(model: PreTrainedModel, rank: int) -> nn.Module:
    lora = LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=rank,
        target_modules="all-linear",
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )
    return get_peft_model(model, lora)

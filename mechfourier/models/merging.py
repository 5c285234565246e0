"""Folding PEFT's layers into the weights. Left unmerged, they give wrong logits in TransformerLens."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

from mechfourier.core.errors import InputError
from mechfourier.models import hub
from mechfourier.models.adapters import learns_a_prompt


def has_adapter(model: nn.Module) -> bool:
    return any(type(module).__module__.startswith("peft.") for module in model.modules())


def merged(model: nn.Module) -> PreTrainedModel:
    """The Hugging Face model with its active adapters folded in, wherever in it they are.

    The modules of `model` are reused, but no weight is written to, so they may be shared with another model.
    """
    if not has_adapter(model):
        return model
    try:
        plain = _unwrapped(model)
    except (NotImplementedError, ValueError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(f"This adapter cannot be merged into the weights: {hub.in_brief(error)}") from error
    if has_adapter(plain):
        raise InputError("This kind of adapter cannot be merged into the weights. Use one that can, such as LoRA.")
    unembedding = plain.get_output_embeddings() if plain.main_input_name == "input_ids" else None
    if unembedding is not None and unembedding.weight is not plain.get_input_embeddings().weight:
        plain.config.tie_word_embeddings = False
    return plain


def _unwrapped(module: nn.Module) -> PreTrainedModel:
    from peft import PeftMixedModel, PeftModel
    from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    if isinstance(module, PeftModel) and module.active_peft_config.is_prompt_learning:
        raise learns_a_prompt()
    if isinstance(module, PeftModel | PeftMixedModel):
        return _unwrapped(module.base_model)
    if isinstance(module, BaseTuner):
        return _unwrapped(module.model)
    if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper):
        module = _merged_layer(module)
    for name, child in module.named_children():
        setattr(module, name, _unwrapped(child))
    for mark in ("peft_config", "_hf_peft_config_loaded"):
        vars(module).pop(mark, None)
    return module


def _merged_layer(layer: Any) -> nn.Module:
    from peft.tuners.tuners_utils import onload_layer
    from peft.utils.other import ModulesToSaveWrapper

    if isinstance(layer, ModulesToSaveWrapper):
        active = [name for name in layer.active_adapters if name in layer.modules_to_save]
        return layer.modules_to_save[active[0]] if active and not layer.disable_adapters else layer.original_module
    layer = getattr(layer, "token_adapter", layer)
    with onload_layer(layer):
        # Merging writes in place. A weight may be the caller's too, or be tied to one that has no adapter.
        for module in layer.get_base_layer().modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                setattr(module, name, nn.Parameter(weight.detach().clone(), weight.requires_grad))
        if not layer.disable_adapters:
            layer.merge()
        elif layer.merged:
            layer.unmerge()
    return layer.get_base_layer()

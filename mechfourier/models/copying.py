"""Taking over a model that the user holds, without changing it."""

import copy
from types import FunctionType

import torch
import transformers
from torch import nn
from transformers import PreTrainedModel

from mechfourier.core.errors import InputError
from mechfourier.models.families import is_encoder_only


def unwrapped(module: nn.Module) -> PreTrainedModel:
    """The module inside any wrappers of `torch.compile` and of data parallelism."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    compiled = dict(module.named_children()).get("_orig_mod")
    return module if compiled is None else unwrapped(compiled)


def shallow_copy(model: nn.Module) -> PreTrainedModel:
    """New modules around the same weight storage, so that wrapping, moving or casting spares the original.

    Nothing in the copy is compiled, since compiled code would not see hooks that come later.
    """
    shared: dict[int, torch.Tensor] = {id(buffer): buffer.detach() for buffer in model.buffers()}
    for weight in model.parameters():
        if type(weight) is nn.Parameter:  # A subclass keeps state of its own, so it is copied whole.
            shared[id(weight)] = nn.Parameter(weight.data, weight.requires_grad)
    return _uncompiled(copy.deepcopy(model, shared))


def _uncompiled(module: nn.Module) -> nn.Module:
    module = unwrapped(module)
    replaced = vars(module).get("forward")
    if hasattr(replaced, "_torchdynamo_orig_callable"):
        del module.forward
    elif isinstance(replaced, FunctionType):
        raise InputError(
            f"The forward of this model's {type(module).__name__} was replaced by a function, which would go on "
            "running your modules and pass our hooks by. Load the model first, and make that change with a hook."
        )
    for name, child in module.named_children():
        setattr(module, name, _uncompiled(child))
    return module


def is_offloaded(model: nn.Module) -> bool:
    """Whether `device_map` keeps some weights elsewhere, and brings them only for a forward pass."""
    return any(weight.is_meta for weight in model.parameters())


def stop_sharing(model: nn.Module) -> None:
    """Give a shallow copy storage of its own, so that its weights can be written to. Tied weights stay tied."""
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.clone()


def cast(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Change a model's precision in place, to what `from_pretrained(dtype=)` gives."""
    # Rounded rotary frequencies are harmless at first, and turn later positions by the wrong angles.
    frequencies = {name: buffer for name, buffer in model.named_buffers() if "inv_freq" in name}
    model.to(dtype)
    for name, buffer in frequencies.items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, buffer)
    model.config.dtype = dtype


def encoder_part(model: PreTrainedModel) -> PreTrainedModel:
    """The encoder of a model such as T5, on the same modules. Any other model is returned as it is."""
    return _placed(model.get_encoder(), model) if is_encoder_only(model.config) else model


def text_part(model: PreTrainedModel) -> PreTrainedModel:
    """The language model inside a multimodal one, on the same modules. Any other model is returned as it is."""
    config = model.config.get_text_config()
    if config is model.config or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return model
    if model.get_output_embeddings() is None:
        return _placed(model.get_decoder(), model) if model.base_model is model else model
    with torch.device("meta"):
        text_model = transformers.AutoModelForCausalLM.from_config(config)
    setattr(text_model, text_model.base_model_prefix, _placed(model.get_decoder(), model))
    text_model.set_output_embeddings(model.get_output_embeddings())
    return text_model.eval()


def _placed(part: PreTrainedModel, whole: PreTrainedModel) -> PreTrainedModel:
    """A part that remembers its path in the checkpoint, under which quantisers know its layers."""
    part.checkpoint_path = next(path for path, module in whole.named_modules() if module is part)
    return part

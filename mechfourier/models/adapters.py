"""A saved PEFT adapter, and what it takes to rebuild the model that it was trained in."""

import copy
import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedModel

from mechfourier.core.errors import InputError
from mechfourier.models import hub

_CLASSES_OF_TASK = {
    "CAUSAL_LM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "SEQ_CLS": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "TOKEN_CLS": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
    "QUESTION_ANS": "MODEL_FOR_QUESTION_ANSWERING_MAPPING",
}
_CLASS_WEIGHTS = re.compile(r"(classifier|score)(\.out_proj)?\.weight")
_PEFT_WRAPPING = re.compile(r"^base_model\.model\.|(?<=\.)(base_layer|token_adapter)\.")


@dataclass(frozen=True)
class Adapter:
    """An adapter as it was saved.

    Attributes:
        folder: Where its files are.
        config: The contents of its `adapter_config.json`.
        weights: Its tensors, named by their paths in the model that it was trained in.
    """

    folder: str
    config: dict[str, Any]
    weights: dict[str, Tensor]

    @classmethod
    def read(cls, folder: str) -> "Adapter":
        config = hub.read_adapter_config(folder)
        safetensors, pickled = Path(folder, "adapter_model.safetensors"), Path(folder, "adapter_model.bin")
        with hub.fetching(folder):
            if safetensors.is_file():
                weights = load_file(safetensors)
            elif pickled.is_file():
                weights = torch.load(pickled, map_location="cpu", weights_only=True)
            else:
                raise InputError(f"{folder} holds no adapter: it has no {safetensors.name} or {pickled.name}.")
            if "prompt_embeddings" in weights:
                raise learns_a_prompt()
            return cls(folder, config, {_PEFT_WRAPPING.sub("", name): weight for name, weight in weights.items()})

    def is_bundled_for(self, base: str) -> bool:
        return Path(self.folder) in hub.BUNDLED.values() and base == self.config["base_model_name_or_path"]

    @torch.no_grad()
    def merge_bundled(self, model: PreTrainedModel) -> None:
        """Add one of our own adapters to GPT-2's weights. They are plain LoRA, so the wait for PEFT is spared."""
        scale = self.config["lora_alpha"] / self.config["r"]
        for name, weight in model.named_parameters():
            if (down := self.weights.get(name.replace(".weight", ".lora_A.weight"))) is not None:
                up = self.weights[name.replace(".weight", ".lora_B.weight")]
                weight.addmm_(down.T.to(weight), up.T.to(weight), alpha=scale)

    def other_head(self, model: PreTrainedModel) -> tuple[type, PretrainedConfig] | None:
        """The class and the config to load instead, if the adapter needs a head that `model` does not have."""
        if self._was_trained_bare(model):
            return None
        config = copy.deepcopy(model.config)
        brings_head = self._parts != {model.base_model_prefix}
        kind = self._trained_class(config)
        if kind is None or not (brings_head or model.base_model is model):
            return None
        for name, weight in self.weights.items():
            if _CLASS_WEIGHTS.fullmatch(name) and len(weight) != config.num_labels:
                config.num_labels, config.problem_type = len(weight), None
        if config.num_labels == model.config.num_labels and isinstance(model, kind):
            return None
        return kind, config

    def attach(self, model: PreTrainedModel, unfilled: set[str]) -> None:
        """Put the adapter's layers into `model`, unmerged. This writes to its weights.

        Args:
            model: The base model, with the head that `other_head` asks for.
            unfilled: The names of its weights that are still random, and which the adapter must therefore hold.
        """
        from peft import PeftModel

        target = model.base_model if self._was_trained_bare(model) else model
        needed = {model.get_parameter(name): name for name in unfilled} | self._grow_vocabulary(model, target)
        held = {weight for name, weight in target.named_parameters(remove_duplicate=False) if name in self.weights}
        if lacking := [name for weight, name in needed.items() if weight not in held]:
            raise InputError(
                f"Neither the adapter {self.folder} nor its base model holds all of {min(lacking)}, which would be "
                "left random. Pass the PEFT model itself, or save it with that module in modules_to_save."
            )
        # PEFT saves spare copies of the embeddings, and an adapter's pooler is not needed by a model that has none.
        is_text = model.main_input_name == "input_ids"
        embeddings = (model.get_input_embeddings(), model.get_output_embeddings()) if is_text else ()
        spare = ["pooler", *(name for name, module in target.named_modules() if module in embeddings)]
        with hub.fetching(self.folder), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*adapter keys")
            adapted = PeftModel.from_pretrained(target, self.folder)
            report = adapted.load_adapter(self.folder, "default")  # Only this call says which weights found a place.
        unused = [key for key in report.unexpected_keys if not any(f".{name}." in key for name in spare)]
        for keys, fault in ((unused, "has no place for"), (report.missing_keys, "would not be given")):
            if keys:
                raise InputError(
                    f"The adapter {self.folder} does not fit this model, which {fault} {len(keys)} of its weights, "
                    f"such as {_PEFT_WRAPPING.sub('', min(keys))}. Use the model that it was trained on."
                )

    @property
    def _parts(self) -> set[str]:
        """The top-level modules that the adapter has weights for."""
        return {name.split(".")[0] for name in self.weights}

    def _was_trained_bare(self, model: PreTrainedModel) -> bool:
        """Whether its paths start inside the base model, as they do if it was trained without a head."""
        return model.base_model_prefix not in self._parts and all(
            hasattr(model.base_model, part) for part in self._parts
        )

    def _trained_class(self, config: PretrainedConfig) -> type | None:
        if classes := _CLASSES_OF_TASK.get(self.config.get("task_type") or ""):
            return getattr(transformers, classes).get(type(config), None)
        recorded = self.config.get("auto_mapping") or {}
        return getattr(transformers, recorded.get("base_model_class", ""), None)

    def _grow_vocabulary(self, model: PreTrainedModel, target: PreTrainedModel) -> dict[Tensor, str]:
        """Resize the embeddings to the adapter's. Returns the weights that this gave random rows, with their names."""
        if model.main_input_name != "input_ids":
            return {}
        embedding = model.get_input_embeddings()
        path = next(name for name, module in target.named_modules() if module is embedding)
        saved = self.weights.get(f"{path}.weight")
        if saved is None or len(saved) == len(embedding.weight):
            return {}
        rows_before = {name: len(weight) for name, weight in model.named_parameters() if weight.ndim == 2}
        model.resize_token_embeddings(len(saved), mean_resizing=False)
        return {
            weight: name
            for name, weight in model.named_parameters()
            if name in rows_before and len(weight) > rows_before[name]
        }


def learns_a_prompt() -> InputError:
    return InputError(
        "This adapter learns a prompt or a prefix, so it has no weights to merge into the model. "
        "Use one that changes weights, such as LoRA."
    )

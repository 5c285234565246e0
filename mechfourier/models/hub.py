"""Plain Hugging Face models, tokenizers and adapters, from a hub name or a folder."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from torch import nn

from mechfourier.core.errors import InputError
from mechfourier.core.files import PathLike
from mechfourier.data.run_record import RECORD_NAME, read_record

BUNDLED = {"gpt2-addition": Path(__file__).parents[1] / "adapters" / "gpt2-addition"}
_NOT_NEEDED = ("pooler.", "masked_spec_embed", "contact_head.", "inv_freq")


@dataclass(frozen=True)
class Source:
    """A model's base weights, and any adapter that goes on top."""

    base: str
    adapter: str | None = None

    def saved_prepend_bos(self) -> bool | None:
        return read_record(Path(self.adapter or self.base)).get("prepend_bos")


def resolve(name: PathLike, adapter: PathLike | None = None) -> Source:
    """Follow a bundled name or an adapter's folder to its base model."""
    folder = BUNDLED.get(str(name), Path(name).expanduser())
    if not (folder / "adapter_config.json").is_file():
        if folder.is_dir() and not (folder / "config.json").is_file():
            unfinished = " Its training has not finished: run it again, or load a checkpoint." * bool(
                read_record(folder)
            )
            raise InputError(f"The folder {folder} holds no model: it has no config.json.{unfinished}")
        return Source(str(folder if folder.is_dir() else name), locate_adapter(adapter))
    if adapter is not None:
        raise InputError(f"{name} is itself an adapter. Name its base model to use adapter={str(adapter)!r}.")
    from peft import PeftConfig

    return Source(str(PeftConfig.from_pretrained(str(folder)).base_model_name_or_path), str(folder))


def locate_adapter(adapter: PathLike | None) -> str | None:
    if adapter is None:
        return None
    folder = BUNDLED.get(str(adapter), Path(adapter).expanduser())
    if folder.exists():
        return str(folder)
    with fetching(str(adapter)):
        return snapshot_download(str(adapter), allow_patterns=["adapter_*.json", "adapter_*.safetensors", RECORD_NAME])


@contextmanager
def fetching(name: str) -> Iterator[None]:
    """Turn the many ways that loading fails into one line, and keep the library's own reports quiet."""
    logging = transformers.utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if Path(name).is_dir():
        logging.disable_progress_bar()
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise InputError(f"Cannot load {name!r}: {_reason(error)}") from error
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def _reason(error: BaseException) -> str:
    cause: BaseException | None = error
    while cause is not None:
        if type(cause).__name__ in ("LocalEntryNotFoundError", "OfflineModeIsEnabled", "ConnectError"):
            return "there is no such folder or cached model, and huggingface.co cannot be reached or does not have it."
        cause = cause.__cause__
    return " ".join(str(error).split())[:300]


def load_config(name: str, **options: Any) -> Any:
    with fetching(name):
        return transformers.AutoConfig.from_pretrained(name, **({"trust_remote_code": False} | options))


def load_weights(name: str, *, dtype: torch.dtype, device_map: Any = None, **options: Any) -> Any:
    """The model with the head that it was saved with. Weights that are missing are an error, never random."""
    config = load_config(name, **options)
    architecture = (config.architectures or [""])[0]
    if architecture.endswith("ForPreTraining") and type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        architecture = "AutoModelForMaskedLM"
    fallback = transformers.AutoModelForCausalLM if architecture.endswith("CausalLM") else transformers.AutoModel
    with fetching(name):
        model, report = getattr(transformers, architecture, fallback).from_pretrained(
            name, dtype=dtype, device_map=device_map, use_safetensors=True, output_loading_info=True, **options
        )
    if missing := sorted(key for key in report["missing_keys"] if not any(part in key for part in _NOT_NEEDED)):
        raise InputError(f"{name!r} lacks {len(missing)} weights, such as {missing[0]}, which would be left random.")
    return model


def load_preprocessor(name: str, main_input: str = "input_ids", **options: Any) -> Any:
    """The tokenizer, image processor or audio processor that goes with a model."""
    options = {"trust_remote_code": False} | options
    with fetching(name):
        if main_input == "pixel_values":
            from transformers.models.auto.image_processing_auto import AutoImageProcessor

            return AutoImageProcessor.from_pretrained(name, **options)
        if main_input == "input_values":
            try:
                return transformers.AutoProcessor.from_pretrained(name, **options)
            except (OSError, TypeError):  # A model with no vocabulary has only a feature extractor.
                return transformers.AutoFeatureExtractor.from_pretrained(name, **options)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # What transformers builds when the files are absent.
        raise InputError(f"{name!r} has no tokenizer files. Pass tokenizer=.")
    return tokenizer


def prepends_bos(tokenizer: Any) -> bool:
    """Whether plain encoding puts a token first, as Llama's BOS and BERT's [CLS] are."""
    return tokenizer.encode("0")[:1] != tokenizer.encode("0", add_special_tokens=False)[:1]


def shallow_copy(model: Any) -> Any:
    """New modules around the same weight storage, so that wrapping, moving or casting spares the original."""
    shared: dict[int, Any] = {id(buffer): buffer.detach() for buffer in model.buffers()}
    for weight in model.parameters():
        shared[id(weight)] = nn.Parameter(weight.data, weight.requires_grad) if type(weight) is nn.Parameter else weight
    return copy.deepcopy(model, shared)


def merged(model: Any, adapter: str | None) -> Any:
    """The model with its adapters folded in. An unmerged one would give wrong logits in TransformerLens."""
    if hasattr(model, "merge_and_unload"):
        model = _merge(model)
    elif getattr(model, "_hf_peft_config_loaded", False):
        raise InputError("This model carries an unmerged adapter. Load its base model and pass adapter= instead.")
    if adapter is None:
        return model
    from peft import PeftModel

    if not (Path(adapter) / "adapter_model.safetensors").is_file():
        raise InputError(f"{adapter} holds no adapter: it has no adapter_model.safetensors.")
    with fetching(adapter):
        return _merge(PeftModel.from_pretrained(model, adapter))


def _merge(adapted: Any) -> Any:
    # Merging writes in place, and these weights may be shared with the user's model.
    for module in adapted.modules():
        for weight in module.base_layer.parameters() if "base_layer" in module._modules else ():
            weight.data = weight.data.clone()
    return adapted.merge_and_unload()

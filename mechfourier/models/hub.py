"""Plain Hugging Face models and tokenizers, from a hub name or a folder."""

import copy
import json
import os
import pickle
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from mechfourier.core.errors import InputError, MechFourierError, warn
from mechfourier.core.files import PathLike
from mechfourier.data.run_record import read_record

BUNDLED = {"gpt2-addition": Path(__file__).parents[1] / "adapters" / "gpt2-addition"}
ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_FILES = ["adapter_model.*", "*.json", "*.txt", "*.model", "*.jinja"]
_PREPROCESSOR_FILES = ("tokenizer_config.json", "preprocessor_config.json", "processor_config.json")
_NEVER_READ = ("masked_spec_embed", "contact_head.", "inv_freq")
_NO_CONVERSION = "DISABLE_SAFETENSORS_CONVERSION"


@dataclass(frozen=True)
class Source:
    """Where a model's parts are.

    Attributes:
        base: The hub name or the folder of its weights. It is empty for a model that was built in memory.
        adapter: The folder of the adapter that goes on top, if there is one.
        revision: The revision of `base` on the hub.
    """

    base: str
    adapter: str | None = None
    revision: str | None = None

    def saved_prepend_bos(self) -> bool | None:
        """Whether the model was trained with a BOS token, if `mechfourier train` made it."""
        folder = self.adapter or self.base
        return read_record(Path(folder)).get("prepend_bos") if folder else None

    def preprocessor(self, main_input: str = "input_ids", *, trust_remote_code: bool = False) -> Any:
        """The adapter's tokenizer or processor, which has any tokens that were added for it, or else the base's."""
        if self.adapter and any((Path(self.adapter) / file).is_file() for file in _PREPROCESSOR_FILES):
            return load_preprocessor(self.adapter, main_input, trust_remote_code=trust_remote_code)
        if not self.base:
            raise InputError("This model was built in memory, so it names no tokenizer or processor. Pass tokenizer=.")
        return load_preprocessor(self.base, main_input, revision=self.revision, trust_remote_code=trust_remote_code)


def resolve(name: PathLike, adapter: PathLike | None = None, revision: str | None = None) -> Source:
    """Find the parts of a model. If `name` is an adapter's, follow it to the base model that it was trained on."""
    folder = _folder_of(name)
    if folder.is_file():
        raise InputError(f"{folder} is a file. Give the folder that holds it and its config.json.")
    if folder.is_dir():
        if (folder / ADAPTER_CONFIG).is_file():
            return _from_adapter(name, str(folder), adapter, revision)
        _require_config(folder)
        if revision is not None:
            warn(f"revision={revision!r} has no effect, since {folder} is a folder. Only a hub name has revisions.")
        return Source(str(folder), locate_adapter(adapter), revision)
    if str(name).startswith((".", "/", "~")):
        raise InputError(f"Cannot load {str(name)!r}: there is no such folder.")
    with fetching(str(name)):
        is_adapter = transformers.utils.find_adapter_config_file(str(name), revision=revision) is not None
    if is_adapter:
        return _from_adapter(name, _download_adapter(str(name), revision), adapter, None)
    located = locate_adapter(adapter)
    if located is not None and revision is None:
        config = read_adapter_config(located)
        if config.get("base_model_name_or_path") == str(name):
            revision = config.get("revision")
    return Source(str(name), located, revision)


def locate_adapter(adapter: PathLike | None) -> str | None:
    """The folder of an adapter, which is downloaded if it is on the hub."""
    if adapter is None:
        return None
    folder = _folder_of(adapter)
    return str(folder) if folder.exists() else _download_adapter(str(adapter))


def read_adapter_config(folder: str) -> dict[str, Any]:
    path = Path(folder) / ADAPTER_CONFIG
    if not path.is_file():
        raise InputError(f"{folder} holds no adapter: it has no {ADAPTER_CONFIG}.")
    with fetching(folder):
        return dict(json.loads(path.read_bytes()))


def _folder_of(name: PathLike) -> Path:
    return BUNDLED.get(str(name), Path(name).expanduser())


def _require_config(folder: Path) -> None:
    if (folder / "config.json").is_file():
        return
    message = f"The folder {folder} holds no model: it has no config.json."
    if read_record(folder):
        message += " Its training has not finished: run it again, or load a checkpoint."
    raise InputError(message)


def _from_adapter(name: PathLike, folder: str, second_adapter: PathLike | None, revision: str | None) -> Source:
    if second_adapter is not None:
        raise InputError(f"{name} is itself an adapter. Name its base model to use adapter={str(second_adapter)!r}.")
    config = read_adapter_config(folder)
    if not (base := config.get("base_model_name_or_path")):
        raise InputError(f"The adapter {name} does not name its base model. Use mf.load(base, adapter={str(name)!r}).")
    return Source(base, folder, revision or config.get("revision"))


def _download_adapter(name: str, revision: str | None = None) -> str:
    with fetching(name):
        return snapshot_download(name, revision=revision, allow_patterns=_ADAPTER_FILES, ignore_patterns=["*/*"])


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
    except (MechFourierError, MemoryError):
        raise
    except Exception as error:  # The readers of weights and tokenizers raise every kind, even a bare Exception.
        raise InputError(f"Cannot load {name!r}: {_reason(name, error)}") from error
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def _reason(name: str, error: BaseException) -> str:
    if name and (damaged := next(filter(is_damaged, sorted(Path(name).glob("*.*"))), None)):
        return f"{damaged.name} is truncated or damaged. Copy, download or save it again."
    cause: BaseException | None = error
    while cause is not None:
        if type(cause).__name__ in ("LocalEntryNotFoundError", "OfflineModeIsEnabled", "ConnectError"):
            return "there is no such folder or cached model, and huggingface.co cannot be reached or does not have it."
        if isinstance(cause, pickle.UnpicklingError | EOFError):
            return (
                "its .bin file is damaged, or holds objects other than tensors, which could run code as they load. "
                "Download it again, or save the weights as safetensors."
            )
        cause = cause.__cause__
    return in_brief(error)


def in_brief(error: BaseException) -> str:
    """Another library's error, short enough to be a part of one line."""
    return " ".join(str(error).split())[:300] or type(error).__name__


def is_damaged(file: Path) -> bool:
    """Whether a file of weights, of a Trainer's state or of settings is cut short or unreadable."""
    try:
        if file.suffix == ".safetensors":
            safe_open(file, framework="pt")
        elif file.suffix == ".json":
            json.loads(file.read_bytes())
        elif file.suffix in (".bin", ".pt", ".pth"):
            with file.open("rb") as stream:  # Before version 1.6, torch wrote pickles. A zip file's index comes last.
                return stream.read(1) != pickle.PROTO and not zipfile.is_zipfile(stream)
    except (OSError, ValueError, RecursionError, SafetensorError):
        return True
    return False


def from_pretrained(kind: Any, name: str | None, **options: Any) -> Any:
    """`kind.from_pretrained(name, **options)`, with errors of one line.

    It reads safetensors, or else `pytorch_model.bin` through torch's restricted loader, which runs no code.
    """
    # Left to itself, transformers would ask a bot to open a pull request on a repository that has no safetensors.
    was_set = _NO_CONVERSION in os.environ
    os.environ.setdefault(_NO_CONVERSION, "1")
    try:
        with fetching(name or kind.__name__):
            return kind.from_pretrained(name, weights_only=True, **({"trust_remote_code": False} | options))
    finally:
        if not was_set:
            os.environ.pop(_NO_CONVERSION, None)


def load_config(name: str, **options: Any) -> PretrainedConfig:
    with fetching(name):
        return transformers.AutoConfig.from_pretrained(name, **({"trust_remote_code": False} | options))


def saved_class(config: PretrainedConfig, *, trust_remote_code: bool = False) -> Any:
    """The class that loads a checkpoint with the head that it was saved with."""
    architecture = config.architectures[0] if config.architectures else "AutoModel"
    if trust_remote_code:
        for auto_class, target in getattr(config, "auto_map", {}).items():
            if auto_class.startswith("AutoModel") and target.endswith(f".{architecture}"):
                return getattr(transformers, auto_class)
    if architecture.endswith("ForPreTraining") and type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        return transformers.AutoModelForMaskedLM
    if hasattr(transformers, architecture):
        return getattr(transformers, architecture)
    if architecture.endswith(("CausalLM", "LMHeadModel")):
        return transformers.AutoModelForCausalLM
    warn(
        f"transformers has no class {architecture}, so {config.name_or_path} is loaded without its head. "
        "To keep the head, build the model yourself and pass it to mf.load."
    )
    return transformers.AutoModel


def count_weights(kind: Any, config: PretrainedConfig, *, trust_remote_code: bool = False) -> int:
    """How many weights a model has, without reading or making room for any."""
    config = copy.deepcopy(config)
    with fetching(config.name_or_path), torch.device("meta"):
        is_auto = hasattr(kind, "from_config")
        empty = kind.from_config(config, trust_remote_code=trust_remote_code) if is_auto else kind(config)
    return int(empty.num_parameters())


def load_weights(name: str | None, kind: Any, **options: Any) -> tuple[PreTrainedModel, set[str]]:
    """A model, and the names of the weights that it computes with but that the checkpoint did not fill."""
    model, report = from_pretrained(kind, name, output_loading_info=True, **options)
    unfilled = {*report["missing_keys"], *(key for key, *_shapes in report["mismatched_keys"])}
    # A bare model is read before its pooler, whereas a classifier reads through it.
    unread = (*_NEVER_READ, "pooler.") if model.base_model is model else _NEVER_READ
    return model, {key for key in unfilled if not any(part in key for part in unread)}


def load_preprocessor(name: str, main_input: str = "input_ids", **options: Any) -> Any:
    """The tokenizer, image processor or audio processor that goes with a model."""
    options = {"trust_remote_code": False} | options
    with fetching(name):
        if main_input == "pixel_values":
            from transformers.models.auto.image_processing_auto import AutoImageProcessor

            return AutoImageProcessor.from_pretrained(name, **options)
        if main_input != "input_ids":
            try:
                return transformers.AutoProcessor.from_pretrained(name, **options)
            except (OSError, TypeError):  # A model with no vocabulary has only a feature extractor.
                return transformers.AutoFeatureExtractor.from_pretrained(name, **options)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    if tokenizer.vocab_size <= len(tokenizer.all_special_ids):  # What transformers builds when the files are absent.
        raise InputError(f"{name!r} has no tokenizer files. Pass tokenizer=.")
    return tokenizer


def prepends_bos(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether plain encoding puts a token first, as Llama's BOS and BERT's [CLS] are."""
    return tokenizer.encode("0")[:1] != tokenizer.encode("0", add_special_tokens=False)[:1]

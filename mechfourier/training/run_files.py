"""Which files in a run's folder are the run's own, so that starting over deletes those and no others."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from mechfourier.core.errors import InputError

_ADAPTER = r"adapter_config\.json|adapter_model\.safetensors"
_TOKENIZER = (
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|preprocessor_config)\.json"
    r"|(vocab|merges)\.txt|(tokenizer|spiece|sentencepiece\.bpe)\.model|chat_template\.jinja"
)
_MODEL = rf"(generation_)?config\.json|model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|{_TOKENIZER}"
_TRAINER_STATE = (
    r"(optimizer|scheduler|scaler)\.(pt|safetensors)|rng_state(_\d+)?\.pth|trainer_state\.json|training_args\.bin"
)
_RESULTS = "training|comparison|removal|schemes|emergence|score|lens|ablation|seed_[0-9]+"

# The folders that jobs make, and the files that they write in each.
_FOLDERS = {
    r"checkpoint-\d+": rf"{_MODEL}|{_ADAPTER}|{_TRAINER_STATE}|README\.md",
    r"task-\d+-seed-\d+(-before)?": _MODEL,
    r"SENTENCE|CHUNK|SENTENCE_FREQ": rf"{_MODEL}|training_args\.bin",
    r"(SENTENCE|CHUNK|SENTENCE_FREQ)-finetuned|finetuned-\d+": r"mechfourier\.json",
    r"corpus": rf"(sentences|plain)\.bin|held-out\.txt|{_TOKENIZER}",
    r"results": rf"summary\.json|report\.html|({_RESULTS})\.(csv|safetensors)",
}


def files_of_run(folder: Path, *, model: bool, adapter: bool) -> list[Path]:
    """What a job has written under its folder, apart from its record. A folder comes after what it holds.

    Args:
        folder: The run's folder.
        model: Whether the job saves a whole model at the top of its folder.
        adapter: Whether it saves an adapter there.
    """
    patterns = [pattern for pattern, is_saved in ((_MODEL, model), (_ADAPTER, adapter)) if is_saved]
    return list(_contents(folder, "|".join(patterns)))


def files_of_part(path: Path) -> list[Path]:
    """The same for one of the folders that jobs make, such as a checkpoint. It is empty for any other path."""
    for name, own_files in _FOLDERS.items():
        if re.fullmatch(name, path.name) and path.is_dir():
            # What a link points to lies outside the run, so only the link is the run's to delete.
            return [path] if path.is_symlink() else [*_contents(path, own_files), path]
    return []


def _contents(folder: Path, own_files: str) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.is_dir():
            yield from files_of_part(path)
        elif re.fullmatch(own_files, path.name):
            yield path


def delete(paths: list[Path]) -> None:
    """Delete these files and links, and those of the folders that are then empty."""
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            with suppress(OSError):
                path.rmdir()
            continue
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise InputError(f"Cannot delete {path}: {error.strerror}. Remove it, or choose a new folder.") from error

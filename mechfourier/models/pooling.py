"""How a sentence encoder turns its tokens' states into one embedding."""

import json
from pathlib import Path

from transformers.utils import cached_file

from mechfourier.models.backends import Backend

POOLINGS = {"mean": "pooling_mode_mean_tokens", "first": "pooling_mode_cls_token", "last": "pooling_mode_lasttoken"}
"""Each with its key in the settings that sentence-transformers saves."""


def saved_pooling(backend: Backend) -> str | None:
    """The pooling that a checkpoint was saved with by sentence-transformers, if it was and we know that kind."""
    if not (source := backend.config.name_or_path):
        return None
    try:
        path = cached_file(source, "1_Pooling/config.json")
    except OSError:  # Most checkpoints have no such file.
        return None
    settings = {} if path is None else json.loads(Path(path).read_bytes())
    return next((name for name, key in POOLINGS.items() if settings.get(key)), None)

"""What differs between the supported releases of TransformerLens and transformers."""

from mechfourier.core.installed import installed

_RENAMED_CACHE = (5, 24)
_LAST_BRIDGE_WITH_OLD_NAME = (4, 5)


def cache_argument() -> str:
    """The name under which a Hugging Face model takes its keys and values."""
    return "cache" if installed("transformers") >= _RENAMED_CACHE else "past_key_values"


def bridge_fault() -> str | None:
    """Why a Bridge around a Hugging Face model cannot be trusted with the installed versions, if it cannot."""
    if installed("transformers") < _RENAMED_CACHE or installed("transformer-lens") > _LAST_BRIDGE_WITH_OLD_NAME:
        return None
    return (
        "with transformers 5.24 or later, the Bridge of TransformerLens up to 4.5 ignores cached keys and values, "
        "and gives wrong logits. Install 'transformers<5.24' to use the Bridge"
    )

"""Fourier features and outlier dimensions in transformers, on TransformerLens."""

import logging

import lazy_loader

__version__ = "0.1.0"

# transformers imports torchao wherever that is installed, and torchao then logs four lines that concern no user.
logging.getLogger("torchao").addFilter(lambda record: not record.getMessage().startswith("Failed to load"))
logging.getLogger("torch.utils._pytree").addFilter(lambda record: "is an Enum subclass" not in record.getMessage())

# Names load on first use, so that importing the package needs no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

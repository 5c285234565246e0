"""Which periods a model computes numbers with."""

import lazy_loader

# Names load on first use, so that the first lens does not wait for the libraries of every other analysis.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

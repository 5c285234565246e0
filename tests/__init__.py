import gc

from tests import shapes  # noqa: F401 (jaxtyping looks its checker up as an attribute)

gc.set_threshold(50_000)  # By default, a quarter of the libraries' import goes into searching for garbage.

from tests import shapes  # noqa: F401 (jaxtyping looks its checker up as an attribute)

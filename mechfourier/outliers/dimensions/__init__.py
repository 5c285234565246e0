"""Finding the dimensions that a model cannot lose, and removing them."""

"""Modular arithmetic in small models, and any model's units over the grid of its operands."""

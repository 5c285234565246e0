"""Removing and turning the readout's waves, and what that does to the answers."""

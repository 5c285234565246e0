"""Frozen values that say what to change and where, the controls that they must beat, and `patched`."""

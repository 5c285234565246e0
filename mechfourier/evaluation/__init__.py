"""Scoring a model on problems, texts, images or audio."""

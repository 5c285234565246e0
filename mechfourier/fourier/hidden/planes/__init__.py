"""Planes of the hidden state in which a number goes round a circle: fitting them, and testing whether they are used."""

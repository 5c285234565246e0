"""Outliers in a few tokens: massive activations, the weights that write them, and the sinks that they feed."""

"""The public parts that analyses are built from: scores, activations, sweeps, and the evidence behind a verdict."""

"""Data and named conditions in, tallies out. It knows nothing of Fourier features or outliers."""

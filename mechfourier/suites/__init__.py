"""Every analysis that applies to a model, in one call."""

from mechfourier.suites.fourier import analyse_fourier
from mechfourier.suites.outliers import analyse_outliers

__all__ = ["analyse_fourier", "analyse_outliers"]

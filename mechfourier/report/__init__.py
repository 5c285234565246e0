"""Results in, one HTML page out; and saved results opened again."""

from mechfourier.report.page import Report
from mechfourier.report.saved import load_result

__all__ = ["Report", "load_result"]

"""What outliers cost when a model is rounded to few bits."""

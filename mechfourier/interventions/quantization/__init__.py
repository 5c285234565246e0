"""Simulated quantisation: `mf.quantized`, its arithmetic and its calibration."""

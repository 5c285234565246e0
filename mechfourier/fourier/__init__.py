"""Which periods a model computes numbers with."""

from mechfourier.fourier.ablation import Ablation, ablate
from mechfourier.fourier.attribution import Attribution, attribute
from mechfourier.fourier.audit import TokenizerAudit, audit_tokenizer
from mechfourier.fourier.causal import CausalMap, causal_map
from mechfourier.fourier.comparison import Comparison, compare
from mechfourier.fourier.embeddings import EmbeddingClusters, EmbeddingSpectrum, embedding_clusters, embedding_spectrum
from mechfourier.fourier.filters import Filter, high_pass, low_pass, remove_periods, single_pass, steer
from mechfourier.fourier.helix import HelixFit, fit_helix
from mechfourier.fourier.lens import FourierLens, LayerAccuracy, digit_lens, fourier_lens
from mechfourier.fourier.minimal import MinimalPeriods, minimal_periods
from mechfourier.fourier.mistakes import ErrorAnalysis, error_analysis
from mechfourier.fourier.one_prompt import NumberLogits, Reconstruction, number_logits, reconstruct
from mechfourier.fourier.operands import OperandSpectrum, Probes, operand_spectrum, probe_residues
from mechfourier.fourier.single_periods import SinglePassAnalysis, single_pass_analysis
from mechfourier.fourier.steering import SteeringTest, steering_test
from mechfourier.fourier.vectors import Spectrum, spectrum
from mechfourier.fourier.writers import HeadLens, PeriodNeurons, head_lens, period_neurons

__all__ = [
    "Ablation",
    "Attribution",
    "CausalMap",
    "Comparison",
    "EmbeddingClusters",
    "EmbeddingSpectrum",
    "ErrorAnalysis",
    "Filter",
    "FourierLens",
    "HeadLens",
    "HelixFit",
    "LayerAccuracy",
    "MinimalPeriods",
    "NumberLogits",
    "OperandSpectrum",
    "PeriodNeurons",
    "Probes",
    "Reconstruction",
    "SinglePassAnalysis",
    "Spectrum",
    "SteeringTest",
    "TokenizerAudit",
    "ablate",
    "attribute",
    "audit_tokenizer",
    "causal_map",
    "compare",
    "digit_lens",
    "embedding_clusters",
    "embedding_spectrum",
    "error_analysis",
    "fit_helix",
    "fourier_lens",
    "head_lens",
    "high_pass",
    "low_pass",
    "minimal_periods",
    "number_logits",
    "operand_spectrum",
    "period_neurons",
    "probe_residues",
    "reconstruct",
    "remove_periods",
    "single_pass",
    "single_pass_analysis",
    "spectrum",
    "steer",
    "steering_test",
]

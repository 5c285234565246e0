"""Which periods a model computes numbers with."""

from mechfourier.fourier.filters.ablation import Ablation, ablate
from mechfourier.fourier.filters.bands import high_pass, low_pass, remove_periods, single_pass, steer
from mechfourier.fourier.filters.causal import CausalMap, causal_map
from mechfourier.fourier.filters.filter import Filter
from mechfourier.fourier.filters.mistakes import ErrorAnalysis, error_analysis
from mechfourier.fourier.filters.single_periods import SinglePassAnalysis, single_pass_analysis
from mechfourier.fourier.filters.steering import SteeringTest, steering_test
from mechfourier.fourier.hidden.audit import TokenizerAudit, audit_tokenizer
from mechfourier.fourier.hidden.embeddings import (
    EmbeddingClusters,
    EmbeddingSpectrum,
    embedding_clusters,
    embedding_spectrum,
)
from mechfourier.fourier.hidden.helix import HelixFit, fit_helix
from mechfourier.fourier.hidden.operands import OperandSpectrum, operand_spectrum
from mechfourier.fourier.hidden.planes.agreement import LensAgreement, lens_agreement
from mechfourier.fourier.hidden.planes.effects import PlaneEffects, plane_effects
from mechfourier.fourier.hidden.planes.fitting import fit_planes
from mechfourier.fourier.hidden.planes.periods import PeriodEffects, period_effects
from mechfourier.fourier.hidden.planes.result import Planes
from mechfourier.fourier.hidden.planes.writers import PlaneWriters, plane_writers
from mechfourier.fourier.hidden.probes import Probes, probe_residues
from mechfourier.fourier.modular.analysis import ModularAnalysis, modular_analysis, modular_problems
from mechfourier.fourier.modular.grids import OperandGrid, operand_grid
from mechfourier.fourier.modular.progress import ModularProgress, modular_progress
from mechfourier.fourier.prompt_search import PromptSearch, find_prompt
from mechfourier.fourier.readout.attribution import Attribution, attribute
from mechfourier.fourier.readout.comparison import Comparison, compare
from mechfourier.fourier.readout.heads import HeadLens, head_lens
from mechfourier.fourier.readout.lens import FourierLens, LayerAccuracy, digit_lens, fourier_lens
from mechfourier.fourier.readout.minimal import MinimalPeriods, minimal_periods
from mechfourier.fourier.readout.neurons import PeriodNeurons, period_neurons
from mechfourier.fourier.readout.one_prompt import NumberLogits, Reconstruction, number_logits, reconstruct
from mechfourier.fourier.readout.vectors import Spectrum, spectrum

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
    "LensAgreement",
    "MinimalPeriods",
    "ModularAnalysis",
    "ModularProgress",
    "NumberLogits",
    "OperandGrid",
    "OperandSpectrum",
    "PeriodEffects",
    "PeriodNeurons",
    "PlaneEffects",
    "PlaneWriters",
    "Planes",
    "Probes",
    "PromptSearch",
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
    "find_prompt",
    "fit_helix",
    "fit_planes",
    "fourier_lens",
    "head_lens",
    "high_pass",
    "lens_agreement",
    "low_pass",
    "minimal_periods",
    "modular_analysis",
    "modular_problems",
    "modular_progress",
    "number_logits",
    "operand_grid",
    "operand_spectrum",
    "period_effects",
    "period_neurons",
    "plane_effects",
    "plane_writers",
    "probe_residues",
    "reconstruct",
    "remove_periods",
    "single_pass",
    "single_pass_analysis",
    "spectrum",
    "steer",
    "steering_test",
]

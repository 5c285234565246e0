"""Which few dimensions a model cannot live without."""

from mechfourier.outliers.advice import OutlierVerdict
from mechfourier.outliers.causes.attention import AttentionCorrelation, attention_correlation
from mechfourier.outliers.causes.attention_maps import AttentionMaps, attention_maps
from mechfourier.outliers.causes.frequency import FrequencyCorrelation, frequency_correlation
from mechfourier.outliers.causes.geometry import Anisotropy, anisotropy
from mechfourier.outliers.causes.positions import PositionProfile, position_profile
from mechfourier.outliers.causes.predicted_frequency import PredictionFrequency, prediction_frequency
from mechfourier.outliers.causes.rarity import FrequencyGeometry, frequency_geometry
from mechfourier.outliers.causes.tagging import PredictionTags, prediction_tags, spacy_tagger
from mechfourier.outliers.dimensions.damage import Damage, dim_damage
from mechfourier.outliers.dimensions.detection import find_outliers
from mechfourier.outliers.dimensions.found import Outliers
from mechfourier.outliers.dimensions.layers import LayerDamage, layer_damage
from mechfourier.outliers.dimensions.weights import NormWeights, norm_weights
from mechfourier.outliers.dimensions.zeroing import clamp_dims, mean_dims, zero_dims
from mechfourier.outliers.massive.activations import MassiveActivations, massive_activations
from mechfourier.outliers.massive.comparison import MassiveDims, massive_dims
from mechfourier.outliers.massive.patches import HighNormPatches, high_norm_patches
from mechfourier.outliers.massive.sinks import AttentionSinks, attention_sinks
from mechfourier.outliers.massive.weights import SuperWeights, super_weights
from mechfourier.outliers.quantization.channels import ChannelRanges, channel_ranges
from mechfourier.outliers.quantization.damage import quantization_damage
from mechfourier.outliers.quantization.result import QuantizationDamage

__all__ = [
    "Anisotropy",
    "AttentionCorrelation",
    "AttentionMaps",
    "AttentionSinks",
    "ChannelRanges",
    "Damage",
    "FrequencyCorrelation",
    "FrequencyGeometry",
    "HighNormPatches",
    "LayerDamage",
    "MassiveActivations",
    "MassiveDims",
    "NormWeights",
    "OutlierVerdict",
    "Outliers",
    "PositionProfile",
    "PredictionFrequency",
    "PredictionTags",
    "QuantizationDamage",
    "SuperWeights",
    "anisotropy",
    "attention_correlation",
    "attention_maps",
    "attention_sinks",
    "channel_ranges",
    "clamp_dims",
    "dim_damage",
    "find_outliers",
    "frequency_correlation",
    "frequency_geometry",
    "high_norm_patches",
    "layer_damage",
    "massive_activations",
    "massive_dims",
    "mean_dims",
    "norm_weights",
    "position_profile",
    "prediction_frequency",
    "prediction_tags",
    "quantization_damage",
    "spacy_tagger",
    "super_weights",
    "zero_dims",
]

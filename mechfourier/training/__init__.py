"""Fine-tuning and pre-training, on the Hugging Face Trainer. Every job resumes from its folder."""

from mechfourier.training.arithmetic import train
from mechfourier.training.checkpoints import Emergence, emergence
from mechfourier.training.classifiers import FineTuning
from mechfourier.training.curves import LearningCurves, learning_curves
from mechfourier.training.grokking import Grokking
from mechfourier.training.pretraining import pretrain
from mechfourier.training.pretraining_recipes import Pretraining
from mechfourier.training.recipes import PRESETS, Recipe
from mechfourier.training.removal import finetune_and_remove
from mechfourier.training.removal_table import RemovalTable
from mechfourier.training.scheme_comparison import SchemeComparison

__all__ = [
    "PRESETS",
    "Emergence",
    "FineTuning",
    "Grokking",
    "LearningCurves",
    "Pretraining",
    "Recipe",
    "RemovalTable",
    "SchemeComparison",
    "emergence",
    "finetune_and_remove",
    "learning_curves",
    "pretrain",
    "train",
]

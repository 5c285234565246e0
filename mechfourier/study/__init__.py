"""The workbench: all that an analysis is built from. Ours import nothing else, so they have no powers that you lack."""

from mechfourier.data.spelling import Numbers, Spelling
from mechfourier.engine.answers import COMPETENT
from mechfourier.engine.scoring import INTACT, Scores
from mechfourier.engine.tally import Tally
from mechfourier.interventions.controls import Draws
from mechfourier.interventions.intervention import Intervention
from mechfourier.models.backends import Parts
from mechfourier.models.readout import Readout
from mechfourier.models.series import as_series
from mechfourier.study.batch import Batch
from mechfourier.study.evidence import Evidence
from mechfourier.study.shorthand import tokenizer_of
from mechfourier.study.study import Study
from mechfourier.study.sweep import Sweep
from mechfourier.study.trials import Trial
from mechfourier.study.weighing import CONTROL_EXAMPLES

__all__ = [
    "COMPETENT",
    "CONTROL_EXAMPLES",
    "INTACT",
    "Batch",
    "Draws",
    "Evidence",
    "Intervention",
    "Numbers",
    "Parts",
    "Readout",
    "Scores",
    "Spelling",
    "Study",
    "Sweep",
    "Tally",
    "Trial",
    "as_series",
    "tokenizer_of",
]

"""The workbench: all that an analysis is built from. Ours import nothing else, so they have no powers that you lack."""

from mechfourier.data.spelling import Numbers, Spelling
from mechfourier.engine.scoring import INTACT, Scores
from mechfourier.engine.tally import Tally
from mechfourier.interventions.controls import Draws
from mechfourier.interventions.intervention import Intervention
from mechfourier.models.backends import Backend as Parts
from mechfourier.models.readout import Readout
from mechfourier.study.batch import Batch
from mechfourier.study.evidence import Evidence
from mechfourier.study.study import CONTROL_EXAMPLES, Study
from mechfourier.study.sweep import Sweep
from mechfourier.study.trials import Trial

__all__ = [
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
]

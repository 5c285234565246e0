"""Problems, texts, images, audio and token counts, and the readers of their files."""

from mechfourier.data.counts import Counts, count_tokens
from mechfourier.data.labelled import Labelled
from mechfourier.data.labelled_tasks import LabelledTask, folder_task, glue
from mechfourier.data.media import Audio, Images
from mechfourier.data.problems import Batch
from mechfourier.data.tasks import Task, split_problems

__all__ = [
    "Audio",
    "Batch",
    "Counts",
    "Images",
    "Labelled",
    "LabelledTask",
    "Task",
    "count_tokens",
    "folder_task",
    "glue",
    "split_problems",
]

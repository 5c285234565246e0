"""Problems, texts, images, audio and token counts, and the readers of their files."""

from mechfourier.data.chats import Chats
from mechfourier.data.counts import Counts, count_tokens
from mechfourier.data.labelled import Labelled
from mechfourier.data.labelled_tasks import LabelledTask, folder_task, glue
from mechfourier.data.media import Audio, Images
from mechfourier.data.problems import Batch, Problems
from mechfourier.data.run_record import read_record
from mechfourier.data.spelling import continuations, find_spelling
from mechfourier.data.tasks import ADDITION, Task, addition, check_template, split_problems
from mechfourier.data.tokenizing import bos_id

__all__ = [
    "ADDITION",
    "Audio",
    "Batch",
    "Chats",
    "Counts",
    "Images",
    "Labelled",
    "LabelledTask",
    "Problems",
    "Task",
    "addition",
    "bos_id",
    "check_template",
    "continuations",
    "count_tokens",
    "find_spelling",
    "folder_task",
    "glue",
    "read_record",
    "split_problems",
]

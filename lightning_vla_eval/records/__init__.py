"""What an evaluation leaves behind, and the files that hold it. docs/records.md gives the formats."""

from lightning_vla_eval.records.details import HeldOutDetail
from lightning_vla_eval.records.files import RecordWriter, read_records, read_scores
from lightning_vla_eval.records.runs import Branch, Origin
from lightning_vla_eval.records.types import AXES, REFERENCE, Episode, Evaluation, HeldOutScores, Outcome

__all__ = [
    "AXES",
    "REFERENCE",
    "Branch",
    "Episode",
    "Evaluation",
    "HeldOutDetail",
    "HeldOutScores",
    "Origin",
    "Outcome",
    "RecordWriter",
    "read_records",
    "read_scores",
]

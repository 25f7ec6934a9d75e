"""Statistics on records: numbers only, and no files."""

from lightning_vla_eval.analysis.selection import selection_score
from lightning_vla_eval.analysis.success import SuccessCounts, factored_rows, wilson_interval

__all__ = ["SuccessCounts", "factored_rows", "selection_score", "wilson_interval"]

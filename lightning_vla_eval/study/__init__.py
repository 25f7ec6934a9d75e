"""Work on saved checkpoints: score them, sweep a condition, find the best, and follow a running job."""

from lightning_vla_eval.study.cluster import launched_team
from lightning_vla_eval.study.evaluate import Scored, evaluate_checkpoints
from lightning_vla_eval.study.plan import Plan, make_plan
from lightning_vla_eval.study.reproduction import ReproductionWarning
from lightning_vla_eval.study.select import Selection, select_checkpoint
from lightning_vla_eval.study.served import make_served_plan
from lightning_vla_eval.study.sweep import Sweep
from lightning_vla_eval.study.watch import Watched, watch_run

__all__ = [
    "Plan",
    "ReproductionWarning",
    "Scored",
    "Selection",
    "Sweep",
    "Watched",
    "evaluate_checkpoints",
    "launched_team",
    "make_plan",
    "make_served_plan",
    "select_checkpoint",
    "watch_run",
]

"""What a simulated benchmark is, what an episode leaves behind, and the processes that simulate."""

from lightning_vla_eval.sim.condition import AXES, IN_DISTRIBUTION, Condition
from lightning_vla_eval.sim.environment import Environment, Observation, Start, fingerprint
from lightning_vla_eval.sim.episode import Episode, Outcome
from lightning_vla_eval.sim.records import Evaluation, RecordFile, read_records
from lightning_vla_eval.sim.scene import SPLITS, Scene
from lightning_vla_eval.sim.suite import Suite, Task

__all__ = [
    "AXES",
    "IN_DISTRIBUTION",
    "SPLITS",
    "Condition",
    "Environment",
    "Episode",
    "Evaluation",
    "Observation",
    "Outcome",
    "RecordFile",
    "Scene",
    "Start",
    "Suite",
    "Task",
    "fingerprint",
    "read_records",
]

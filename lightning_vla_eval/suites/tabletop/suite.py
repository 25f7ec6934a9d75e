"""The tabletop as a suite."""

from typing import Any

from lightning_vla_eval.sim import Environment, Suite, Task
from lightning_vla_eval.suites.tabletop.task import CONDITIONS


class Tabletop(Suite):
    """A round pusher must push the named puck into the named zone, under 11 conditions. It needs no GL.

    Observations are ``observation.images.top`` (64 x 64), ``observation.state`` (the pusher's x and y, in metres)
    and ``task``. An action is the pusher's velocity, in [-1, 1]^2.

    Args:
        true_state: also give ``observation.environment_state``, for the demonstrator or an oracle.
    """

    name = "tabletop"
    conditions = CONDITIONS
    tasks = (Task("push"),)
    default_max_batch = 128
    default_timeout = 60.0

    def __init__(self, true_state: bool = False) -> None:
        self.true_state = true_state

    def make_env(self) -> Environment:
        # Imported here, so that only the processes that simulate load MuJoCo.
        from lightning_vla_eval.suites.tabletop.environment import TabletopEnvironment

        return TabletopEnvironment(self.true_state)

    def protocol(self) -> dict[str, Any]:
        return {"true_state": self.true_state}

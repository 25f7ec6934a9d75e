"""The tabletop as a suite."""

from typing import Any

from lightning_vla_eval.sim import Environment, Suite, Task
from lightning_vla_eval.suites.tabletop.task import CONDITIONS


class Tabletop(Suite):
    """A benchmark in which a round pusher must push the named puck into the named zone, under 11 conditions.

    It needs no GL. An episode has at most 120 control steps at 10 Hz, and succeeds when the puck's centre comes within
    0.05 m of the zone's. docs/tabletop.md has the details.

    Observations are ``observation.images.top`` (64 x 64), ``observation.state`` (the pusher's x and y, in metres)
    and ``task``. An action is the pusher's velocity in [-1, 1]^2, in units of 0.2 m/s.

    Args:
        true_state: also give ``observation.environment_state`` (13 values), for the demonstrator or an oracle.

    Example:
        >>> from lightning_vla_eval import Scene
        >>> suite = Tabletop()
        >>> env = suite.make_env()
        >>> env.reset(Scene(0, "test", "push", 0), suite.conditions[0]).max_steps
        120
        >>> {key: value.shape for key, value in env.observe().items()}
        {'observation.images.top': (64, 64, 3), 'observation.state': (2,)}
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

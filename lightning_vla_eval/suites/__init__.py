"""The benchmarks. Each loads its simulator only when it is used."""

from typing import TYPE_CHECKING

from lightning_vla_eval._lazy import lazy_exports

if TYPE_CHECKING:
    from lightning_vla_eval.suites.check import check_suite
    from lightning_vla_eval.suites.gym import GymCondition, GymSuite
    from lightning_vla_eval.suites.libero import Libero
    from lightning_vla_eval.suites.tabletop import Tabletop

__all__ = ["GymCondition", "GymSuite", "Libero", "Tabletop", "check_suite"]

_HOMES = {"GymCondition": "gym", "GymSuite": "gym", "Libero": "libero", "Tabletop": "tabletop", "check_suite": "check"}
__getattr__, __dir__ = lazy_exports(__name__, _HOMES)

"""What may change between two episodes of one scene."""

from dataclasses import dataclass

from lightning_vla_eval._checks import check_name

# The order of rows in a table. A suite may name further axes.
AXES = ("none", "language", "object", "spatial", "initial state", "camera", "lighting", "embodiment")


@dataclass(frozen=True)
class Condition:
    """One change to the reference set-up, along one axis. Subclass it to carry the change's values."""

    name: str
    axis: str

    def __post_init__(self) -> None:
        check_name("A condition's name", self.name)


IN_DISTRIBUTION = Condition("in_distribution", "none")

"""Makes a condition's change to a scene that has come to rest, and leaves all else as it is."""

from collections.abc import Callable
from itertools import combinations

import mujoco
import numpy as np

from lightning_vla_eval.sim import Scene
from lightning_vla_eval.suites.libero.conditions import CAMERAS, LiberoCondition
from lightning_vla_eval.suites.libero.world import World
from lightning_vla_eval.suites.mujoco_changes import move_camera, scale_lights, tint_bodies

_TRIES = 60
_OVERLAP = 0.0005  # metres
#: Kinds of object, by the word with which an instruction names their colour.
_NAMED_BY_COLOUR = {"black": ("akita_black_bowl",), "white": ("porcelain_mug", "white_yellow_mug")}


def apply(condition: LiberoCondition, world: World, scene: Scene) -> None:
    """Make the condition's changes to the colours, the scene camera, the lights, the objects and the arm."""
    if condition.tint is not None:
        tint_bodies(world.model, _recolourable(world), condition.tint)
    if condition.camera_turn or any(condition.camera_shift):
        move_camera(world.model, CAMERAS["image"], condition.camera_shift, condition.camera_turn)
    scale_lights(world.model, condition.light)
    if condition.object_shift:
        _move_objects(world, condition.object_shift, scene.rng("objects"))
    if condition.arm_shift:
        _move_arm(world, condition.arm_shift, scene.rng("arm"))


def _recolourable(world: World) -> list[int]:
    """The bodies of all objects and fixtures, but for those that the instruction names by their colour."""
    words = world.task.instruction.split()
    kept = tuple(kind for colour, kinds in _NAMED_BY_COLOUR.items() if colour in words for kind in kinds)
    return [body for name, body in world.env.obj_body_id.items() if not name.startswith(kept)]


def _move_objects(world: World, distance: float, rng: np.random.Generator) -> None:
    """Slide each stack in a direction of its own. One that has no room stays."""
    moved = False
    for stack in _stacks(world):
        joints = [world.model.joint(world.env.objects_dict[name].joints[-1]) for name in stack]
        addresses = np.array([joint.qposadr[0] + np.arange(2) for joint in joints])
        moved |= _nudge(world, addresses, lambda: distance * _direction(rng, 2))
    if not moved:
        raise RuntimeError(f"No object of {world.task.name} has room to move by {distance} m.")


def _move_arm(world: World, distance: float, rng: np.random.Generator) -> None:
    addresses = np.arange(world.model.nq)[world.arm.joints]
    if not _nudge(world, addresses, lambda: distance * _direction(rng, len(addresses))):
        raise RuntimeError(f"The arm of {world.task.name} has no room to move by {distance} rad.")
    world.arm.hold_here()


def _stacks(world: World) -> list[list[str]]:
    """Each object that stands on the table or floor, with what stands on it. What is on a fixture stays there."""
    env, problem = world.env, world.env.parsed_problem
    supports = {}
    for relation, name, *place in problem["initial_state"]:
        if relation in ("on", "in") and name in env.objects_dict:
            supports[name] = problem["regions"][place[0]]["target"] if place[0] in problem["regions"] else place[0]
    stacks: dict[str, list[str]] = {}
    for name in supports:
        base = name
        while supports[base] in supports:
            base = supports[base]
        if supports[base] not in env.fixtures_dict:
            stacks.setdefault(base, []).append(name)
    return list(stacks.values())


def _nudge(world: World, addresses: np.ndarray, draw: Callable[[], np.ndarray]) -> bool:
    """Add to these values of ``qpos`` the first draw that keeps the invariants. Returns whether one did."""
    qpos, before, invariants = world.data.qpos, world.data.qpos[addresses], _invariants(world)
    for _ in range(_TRIES):
        change = draw()
        qpos[addresses] = before + change
        if _invariants(world) == invariants:
            world.arm.seen_qpos[addresses] += change
            return True
    qpos[addresses] = before
    world.forward()
    return False


def _invariants(world: World) -> tuple[object, ...]:
    """What moving an object or the arm must not change.

    These are the contacts, the joints at a limit, the goals that are met, and which of two objects of one kind is
    nearer to each other object: "the bowl next to the plate" must stay the same bowl.
    """
    model, data = world.model, world.data
    world.forward()
    bodies = model.body_rootid[model.geom_bodyid[data.contact.geom]]
    # With the depth, as two that already touch could otherwise be pushed into each other.
    depths = (-data.contact.dist / _OVERLAP).astype(int).clip(0).tolist()
    touching = {(frozenset(pair), depth) for pair, depth in zip(bodies.tolist(), depths, strict=True)}
    at_limit = set(data.efc_id[data.efc_type == mujoco.mjtConstraint.mjCNSTR_LIMIT_JOINT].tolist())
    places = {name: world.position(name)[:2] for name in world.env.objects_dict}
    nearer = [
        np.linalg.norm(places[first] - place) < np.linalg.norm(places[second] - place)
        for first, second in combinations(places, 2)
        if first.rpartition("_")[0] == second.rpartition("_")[0]
        for place in places.values()
    ]
    return touching, at_limit, world.goals_met(), nearer


def _direction(rng: np.random.Generator, size: int) -> np.ndarray:
    vector = rng.normal(size=size)
    return vector / np.linalg.norm(vector)

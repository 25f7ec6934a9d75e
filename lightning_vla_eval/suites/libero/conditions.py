"""LIBERO's conditions: the reference set-up, the ten changes to it, and the instructions' other wordings."""

import re
from dataclasses import dataclass
from typing import Literal

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.sim import Condition

#: LIBERO's cameras, by LeRobot's names for them.
CAMERAS = {"image": "agentview", "image2": "robot0_eye_in_hand"}


# Other wordings of the 40 instructions. They are model-written. A paraphrase recasts the sentence and keeps every
# name. A synonym keeps the sentence and renames what is handled.
_PARAPHRASES = {
    # libero_spatial, then libero_object.
    r"pick up the (black bowl .+) and place it on the plate": r"the \1 goes on the plate, so move it there",
    r"pick up the (.+) and place it in the basket": r"the basket is where the \1 should go, so put it in",
    # libero_goal.
    r"open the middle drawer of the cabinet": "pull the cabinet's middle drawer open",
    r"open the top drawer and put the bowl inside": "the bowl goes inside the top drawer, so open that first",
    r"push the plate to the front of the stove": "get the plate to the front of the stove by pushing it",
    r"turn on the stove": "the stove needs to be turned on",
    # libero_10.
    r"put both the (.+) and the (.+) in the basket": r"the basket should get the \1 as well as the \2",
    r"turn on the stove and put the moka pot on it": "the moka pot goes on the stove once you have turned the stove on",
    r"put the (.+) in the (bottom drawer of the cabinet|microwave) and close it": (
        r"close the \2 after putting the \1 in it"
    ),
    r"put the white mug on the left plate and put the yellow and white mug on the right plate": (
        "the left plate gets the white mug, and the right plate gets the yellow and white mug"
    ),
    r"pick up the book and place it in the back compartment of the caddy": (
        "the caddy's back compartment is where the book should go, so put it in"
    ),
    r"put the white mug on the plate and put the chocolate pudding to the right of the plate": (
        "the white mug goes on the plate, and to the plate's right goes the chocolate pudding"
    ),
    r"put both moka pots on the stove": "each of the moka pots should end up on the stove",
    # The rest of libero_goal.
    r"put the (.+?) (on top of|on|in) the (.+)": r"\2 the \3 is where the \1 should end up",
}
_SYNONYMS = {
    "alphabet soup": "letter pasta broth",
    "basket": "hamper",
    "bbq sauce": "barbecue marinade",
    "book": "volume",
    "bowl": "basin",
    "butter": "block of dairy fat",
    "cabinet": "cupboard",
    "caddy": "desk organizer",
    "chocolate pudding": "cocoa dessert",
    "cream cheese": "soft cheese",
    "ketchup": "catsup",
    "microwave": "oven",
    "milk": "dairy drink",
    "moka pot": "coffee maker",
    "mug": "cup",
    "orange juice": "citrus drink",
    "plate": "platter",
    "rack": "stand",
    "salad dressing": "vinaigrette",
    "stove": "cooktop",
    "tomato sauce": "marinara",
    "wine bottle": "flask of wine",
}


@dataclass(frozen=True)
class LiberoCondition(Condition):
    """A condition of LIBERO. The defaults are the reference.

    Attributes:
        wording: LIBERO's own instruction, a ``"paraphrase"`` of it, or one with a ``"synonym"`` for each object.
        tint: multiplies the red, green and blue of objects and fixtures, but for those that are named by colour.
        object_shift: how far each free-standing object moves, with what it carries, in metres.
        arm_shift: how far the seven joints start from their usual angles, as a norm in radians.
        camera_shift: of the scene camera, in metres: away from the robot, to its left, and up.
        camera_turn: of the scene camera, in degrees about the vertical.
        blocked: the camera that gives black frames.
        light: multiplies every light.
        arm_speed: multiplies the motion that an action asks for.
    """

    wording: Literal["training", "paraphrase", "synonym"] = "training"
    tint: tuple[float, float, float] | None = None
    object_shift: float = 0.0
    arm_shift: float = 0.0
    camera_shift: tuple[float, float, float] = (0.0, 0.0, 0.0)
    camera_turn: float = 0.0
    blocked: str | None = None
    light: float = 1.0
    arm_speed: float = 1.0


CONDITIONS = (
    LiberoCondition("in_distribution", "none"),
    LiberoCondition("paraphrase", "language", wording="paraphrase"),
    LiberoCondition("synonym", "language", wording="synonym"),
    LiberoCondition("recoloured", "object", tint=(0.45, 1.0, 0.7)),
    LiberoCondition("objects_moved", "spatial", object_shift=0.05),
    LiberoCondition("arm_moved", "initial state", arm_shift=0.25),
    # It turns back towards the middle of the scene, so that the objects stay in view.
    LiberoCondition("camera_moved", "camera", camera_shift=(0.0, 0.1, 0.04), camera_turn=8.0),
    LiberoCondition("scene_camera_blocked", "camera", blocked="image"),
    LiberoCondition("wrist_camera_blocked", "camera", blocked="image2"),
    LiberoCondition("dim_light", "lighting", light=0.5),
    LiberoCondition("slower_arm", "embodiment", arm_speed=0.75),
)


def reword(instruction: str, wording: str) -> str:
    """One of LIBERO's instructions as it is (``"training"``), as a ``"paraphrase"`` or with a ``"synonym"``."""
    if wording == "training":
        return instruction
    if wording == "synonym":
        return re.sub("|".join(_SYNONYMS), lambda name: _SYNONYMS[name[0]], instruction)
    for pattern, form in _PARAPHRASES.items():
        if match := re.fullmatch(pattern, instruction):
            return match.expand(form)
    raise InputError(f"There is no paraphrase of {instruction!r}, which is not one of LIBERO's 40 instructions.")

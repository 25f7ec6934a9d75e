"""Other wordings of the 40 instructions. They are model-written.

A paraphrase recasts the sentence and keeps every name. A synonym keeps the sentence and renames what is handled.
"""

import re

from lightning_vla_eval._arguments import InputError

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

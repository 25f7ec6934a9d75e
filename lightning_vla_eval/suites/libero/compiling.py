"""Compiles a task's model with no more in memory than a worker needs."""

import ctypes
import mmap
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from xml.etree import ElementTree

import mujoco
import numpy as np

#: MuJoCo's cache of parsed meshes and textures halves the time of a load. This much holds the robot and a scene.
_CACHE_BYTES = 300_000_000


@contextmanager
def compiling(visible: bool) -> Iterator[None]:
    """Enclose the building of LIBERO's environment. Unless it is ``visible``, its model has only what physics needs."""
    from robosuite.utils.binding_utils import MjSim

    # robosuite compiles in its constructor, before a processor for the XML can be set.
    stock = vars(MjSim)["from_xml_string"]
    MjSim.from_xml_string = staticmethod(lambda xml: MjSim(_compile(xml if visible else without_looks(xml))))
    try:
        yield
    finally:
        MjSim.from_xml_string = stock


def without_looks(xml: str) -> str:
    """A model without textures, and with a dot for each mesh that is only seen, so that geoms keep their numbers."""
    root = ElementTree.fromstring(xml)
    for geom in root.iter("geom"):
        # robosuite takes the masses from group 0 alone.
        if "mesh" in geom.attrib and [geom.get(key) for key in ("contype", "conaffinity", "group")] == ["0", "0", "1"]:
            del geom.attrib["mesh"]
            geom.attrib.update(type="sphere", size="0.001")
    meshes = {geom.get("mesh") for geom in root.iter("geom")}
    for assets in root.iter("asset"):
        for asset in list(assets):
            asset.attrib.pop("texture", None)
            if asset.tag == "texture" or (asset.tag == "mesh" and asset.get("name") not in meshes):
                assets.remove(asset)
    return ElementTree.tostring(root, encoding="unicode")


def discard(array: np.ndarray) -> None:
    """Give the memory of a model's array back to the system. It must never be read again."""
    start = -(-array.ctypes.data // mmap.PAGESIZE) * mmap.PAGESIZE
    length = (array.ctypes.data + array.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if sys.platform == "linux" and length > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)


def trim_heap() -> None:
    """Give freed memory back to the system, where the C library would keep it."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _compile(xml: str) -> mujoco.MjModel:
    if hasattr(mujoco, "mj_setCacheCapacity"):
        mujoco.mj_setCacheCapacity(mujoco.mj_getCache(), _CACHE_BYTES)
    model = mujoco.MjModel.from_xml_string(xml)
    # MuJoCo keeps the last file that it parsed, with a copy of every mesh and texture.
    mujoco.MjModel.from_xml_string("<mujoco/>")
    trim_heap()
    return model

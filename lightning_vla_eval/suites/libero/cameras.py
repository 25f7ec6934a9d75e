"""Renders LIBERO's cameras, with the same pixels as robosuite."""

from functools import partial
from importlib import import_module

import mujoco
import numpy as np

from lightning_vla_eval.suites.gl import Display, environment
from lightning_vla_eval.suites.libero.compiling import discard, trim_heap
from lightning_vla_eval.suites.libero.redraw import LastFrame, Redrawer

_HIDDEN_GROUP = 5
_NONE = np.empty(0, dtype=int)


class Cameras:
    """Renders one model's cameras in a GL context of its own.

    It takes the model's textures, so a model can have only one. Close it: left to the garbage collector, it
    may free another context's textures.
    """

    def __init__(self, model: mujoco.MjModel, size: int, display: Display) -> None:
        self._model, self._viewport = model, mujoco.MjrRect(0, 0, size, size)
        if hasattr(model, "tex_colorspace"):
            # From 3.3.3 MuJoCo decodes sRGB textures, which makes floors darker than in the demonstrations.
            model.tex_colorspace[:] = mujoco.mjtColorSpace.mjCOLORSPACE_LINEAR
        if not model.light_castshadow.any():
            model.vis.quality.shadowsize = 0
        model.vis.global_.offwidth = model.vis.global_.offheight = size
        with environment(display.variables()):
            self._gl = import_module(f"mujoco.{display.backend}").GLContext(size, size)
            self._gl.make_current()
        self._context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_150)
        discard(model.tex_data)  # GL has its own copy
        trim_heap()
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
        self._scene, self._options = mujoco.MjvScene(model, maxgeom=1000), mujoco.MjvOption()
        self._options.geomgroup[0] = 0  # the collision shapes
        self._camera = mujoco.MjvCamera()
        self._camera.type = mujoco.mjtCamera.mjCAMERA_FIXED
        # A GPU draws every triangle in less time than it takes to choose among them.
        self._redraws = display.is_software and not model.light_castshadow.any()
        self._redrawers: dict[str, Redrawer] = {}

    def render(self, data: mujoco.MjData, camera: str, last: dict[str, LastFrame]) -> np.ndarray:
        """A ``(size, size, 3)`` uint8 frame, bottom row first. The next call may overwrite it.

        ``last`` is an episode's cache by camera, and starts empty. Colours and lights must not change while it is used.
        """
        if not self._redraws:
            return self.draw(data, camera)
        if camera not in self._redrawers:
            number, size = self._model.camera(camera).id, self._viewport.width
            self._redrawers[camera] = Redrawer(self._model, self._options.geomgroup, number, size)
        if camera not in last:
            last[camera] = self._redrawers[camera].blank()
        return self._redrawers[camera].render(data, partial(self.draw, data, camera), last[camera])

    def draw(self, data: mujoco.MjData, camera: str, left_out: np.ndarray = _NONE, reflect: bool = True) -> np.ndarray:
        """Render a whole frame without the cache, leaving out the geoms in ``left_out``."""
        self._camera.fixedcamid = self._model.camera(camera).id
        groups = self._model.geom_group.copy()
        self._model.geom_group[left_out] = _HIDDEN_GROUP
        everything = mujoco.mjtCatBit.mjCAT_ALL
        mujoco.mjv_updateScene(self._model, data, self._options, None, self._camera, everything, self._scene)
        self._model.geom_group[:] = groups
        self._scene.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = reflect
        self._gl.make_current()
        mujoco.mjr_render(self._viewport, self._scene, self._context)
        frame = np.empty((self._viewport.height, self._viewport.width, 3), dtype=np.uint8)
        mujoco.mjr_readPixels(frame, None, self._viewport, self._context)
        return frame

    def close(self) -> None:
        """Free the GL context."""
        self._gl.make_current()
        self._context.free()
        self._gl.free()
        del self._context, self._gl

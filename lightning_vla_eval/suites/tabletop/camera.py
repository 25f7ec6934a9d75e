"""A top camera that casts rays, and so needs no GL."""

import cmath
import math
from collections.abc import Sequence

import mujoco
import numpy as np

from lightning_vla_eval.suites.tabletop.task import TABLE_HALF_WIDTH, ZONE_CENTRES, TabletopCondition

#: Geom groups: what is drawn once, and what is drawn in each frame.
FIXED, MOVING = 0, 1
_HEIGHT = 1.0
_TABLE, _ZONE, _PUSHER, _BEYOND = (225, 225, 220), (175, 175, 170), (25, 25, 25), (90, 90, 90)
_FIRST_MOVING = 1 + len(ZONE_CENTRES)
# Later MuJoCo versions take an array for the surface normals too.
_NORMALS = {"normal": None} if "normal:" in mujoco.mj_multiRay.__doc__ else {}


class Camera:
    """The top camera: it gives each pixel the colour of the geom that its ray hits. Up is +y, and right is +x.

    The table and zones are drawn once; a frame casts only the rays that pass near something that moves.
    """

    def __init__(self, model: mujoco.MjModel, condition: TabletopCondition, size: int) -> None:
        self._model, self._size = model, size
        self._origin = np.array([*condition.camera_shift, _HEIGHT])
        turn = cmath.exp(1j * math.radians(condition.camera_turn))
        pixel = 2 * TABLE_HALF_WIDTH / size / _HEIGHT
        self._to_pixels = 1 / (turn * pixel)
        steps = (np.arange(size) - (size - 1) / 2) * pixel
        slopes = ((steps - 1j * steps[:, None]) * turn).ravel()
        self._rays = np.stack([slopes.real, slopes.imag, -np.ones(size * size)], axis=1)
        self._rays /= np.linalg.norm(self._rays, axis=1, keepdims=True)
        # A ray that hits nothing gives -1: the last colour.
        colours = [_TABLE, *[_ZONE] * len(ZONE_CENTRES), _PUSHER, *condition.puck_colours, _BEYOND]
        self._palette = np.array(colours, dtype=np.uint8)
        self._groups = np.eye(6, dtype=np.uint8)
        self._groups[MOVING, FIXED] = 1
        # Perspective stretches an outline by up to 15% at the corners.
        reach = 1.15 * model.geom_rbound[_FIRST_MOVING:] / _HEIGHT / pixel + 0.75
        self._windows = [self._disc(radius) for radius in reach]
        data = mujoco.MjData(model)
        mujoco.mj_kinematics(model, data)
        self._background = self._cast(data, self._rays, self._groups[FIXED])

    def render(self, data: mujoco.MjData) -> np.ndarray:
        """A ``(size, size, 3)`` uint8 frame. The geoms' poses must be up to date."""
        middle, windows = (self._size - 1) / 2, []
        for (x, y, z), window in zip(
            (data.geom_xpos[_FIRST_MOVING:] - self._origin).tolist(), self._windows, strict=True
        ):
            if z < 0:
                seen = complex(x, y) / -z * self._to_pixels
                windows.append(window + (round(middle - seen.imag) * self._size + round(middle + seen.real)))
        # A window that hangs over the edge wraps onto other pixels, which are then drawn needlessly but rightly.
        pixels = np.concatenate(windows) % len(self._rays)
        frame = self._background.copy()
        frame[pixels] = self._cast(data, self._rays[pixels], self._groups[MOVING])
        return frame.reshape(self._size, self._size, 3)

    def render_every_ray(self, data: mujoco.MjData, shift: Sequence[float] = (0.0, 0.0)) -> np.ndarray:
        """Render by casting every ray. It is slower, but allows a further ``shift`` of the camera, in metres."""
        return self._cast(data, self._rays, self._groups[MOVING], shift).reshape(self._size, self._size, 3)

    def _disc(self, radius: float) -> np.ndarray:
        """The offsets, in a flattened frame, of the pixels within ``radius`` of one."""
        span = np.arange(-math.ceil(radius), math.ceil(radius) + 1)
        return (span[:, None] * self._size + span)[np.hypot(span[:, None], span) <= radius]

    def _cast(
        self, data: mujoco.MjData, rays: np.ndarray, groups: np.ndarray, shift: Sequence[float] = (0.0, 0.0)
    ) -> np.ndarray:
        geoms, distances = np.empty(len(rays), dtype=np.int32), np.empty(len(rays))
        arguments = (
            self._model,
            data,
            np.add(self._origin, (*shift, 0.0)),
            rays.ravel(),
            groups,
            True,
            -1,
            geoms,
            distances,
        )
        mujoco.mj_multiRay(*arguments, **_NORMALS, nray=len(rays), cutoff=mujoco.mjMAXVAL)
        return self._palette[geoms]

"""Conservative bounds on where geoms may appear in a camera's square frame.

An area is a rectangle of pixels: left, bottom, right and top, the last two exclusive. ``hulls`` is
``(geoms, corners, 3)``: the corners of a convex shape around each geom, in world coordinates.
"""

import math
from itertools import product

import mujoco
import numpy as np
from scipy.spatial import HalfspaceIntersection

_CORNERS = np.array(list(product((-1.0, 1.0), repeat=3)))
_FACES = np.array([way for way in product((-1.0, 0.0, 1.0), repeat=3) if any(way)])
_MOST_CORNERS = 2 * len(_FACES) - 4
# In metres: far more than the rounding of single precision or of the depth buffer.
_MARGIN = 0.002


def bounding_hull(model: mujoco.MjModel, geom: int) -> np.ndarray:
    """The corners, in the geom's frame, of a shape with 26 faces around a mesh, or of a box around anything else."""
    corners = model.geom_aabb[geom, :3] + model.geom_aabb[geom, 3:] * _CORNERS
    if model.geom_type[geom] == mujoco.mjtGeom.mjGEOM_MESH:
        mesh, rotation = model.geom_dataid[geom], np.empty(9)
        vertices = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]].astype(float)
        # Aligned with the body's axes, as most objects are. A mesh's own frame follows its inertia.
        mujoco.mju_quat2Mat(rotation, model.geom_quat[geom])
        normals = _FACES @ rotation.reshape(3, 3)
        offsets = (normals @ vertices.T).max(axis=1, keepdims=True) + 1e-4
        corners = HalfspaceIntersection(np.hstack([normals, -offsets]), vertices.mean(axis=0)).intersections
    return np.resize(corners, (_MOST_CORNERS, 3))


class View:
    """Projects hulls into the frame of one camera at its present pose."""

    def __init__(self, model: mujoco.MjModel, data: mujoco.MjData, camera: int, size: int) -> None:
        self._model, self._data, self._size = model, data, size
        self._eye, self._rotation = data.cam_xpos[camera], data.cam_xmat[camera].reshape(3, 3)
        self._slope = math.tan(math.radians(model.cam_fovy[camera]) / 2)
        self.whole = np.array([0, 0, size, size])

    def areas(self, hulls: np.ndarray) -> np.ndarray:
        """An area around each hull, with a pixel to spare."""
        local = (hulls - self._eye) @ self._rotation
        across, edge = local[..., :2], -local[..., 2:] * self._slope
        pixels = (across / np.maximum(edge, 1e-9) + 1) * self._size / 2
        areas = np.hstack([np.floor(pixels.min(axis=1)) - 1, np.ceil(pixels.max(axis=1)) + 1])
        # What reaches behind the camera may be anywhere, unless it is wholly beyond one side of the view.
        is_aside = (np.concatenate([across, -across], axis=2) > edge + _MARGIN).all(axis=1).any(axis=1)
        reaches_behind = (edge < 1e-6).any(axis=(1, 2))
        areas[reaches_behind] = self.whole * ~is_aside[reaches_behind, None]
        return areas.clip(0, self._size).astype(int)

    def reflections(self, hulls: np.ndarray, box: int) -> np.ndarray:
        """An area around each hull's mirror image in a box's top face, were that face endless."""
        normal = self._data.geom_xmat[box, 2::3]
        heights = (hulls - self._data.geom_xpos[box]) @ normal - self._model.geom_size[box, 2]
        return self.areas(hulls - 2 * heights[..., None] * normal) * (heights > -_MARGIN).any(axis=1, keepdims=True)

    def areas_above(self, hulls: np.ndarray, box: int) -> np.ndarray:
        """An area around the part of each hull that rises above a box's top face."""
        rotation, centre = self._data.geom_xmat[box].reshape(3, 3), self._data.geom_xpos[box]
        local = (hulls - centre) @ rotation
        low, high = local.min(axis=1, keepdims=True), local.max(axis=1, keepdims=True)
        low[..., 2] = low[..., 2].clip(min=self._model.geom_size[box, 2] - _MARGIN)
        return self.areas(np.where(_CORNERS > 0, high, low) @ rotation.T + centre) * (low[..., 2] <= high[..., 2])

    def is_filled_by_top(self, areas: np.ndarray, box: int) -> bool:
        """Whether a box's top face covers these areas, and so hides in them all that is below it."""
        pixels = np.array(list(product(*zip(areas.min(axis=0)[:2], areas.max(axis=0)[2:], strict=True))))
        rays = np.hstack([(2 * pixels / self._size - 1) * self._slope, -np.ones((4, 1))]) @ self._rotation.T
        rotation, size = self._data.geom_xmat[box].reshape(3, 3), self._model.geom_size[box]
        start, rays = (self._eye - self._data.geom_xpos[box]) @ rotation, rays @ rotation
        if (rays[:, 2] >= 0).any():
            return False
        depths = (size[2] - start[2]) / rays[:, 2:]
        is_clipped = depths.min() < self._model.vis.map.znear * self._model.stat.extent + _MARGIN
        return not is_clipped and bool((np.abs(start + depths * rays)[:, :2] < size[:2] - _MARGIN).all())


def intersection(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The overlap of two arrays of areas, which broadcast."""
    return np.concatenate([np.maximum(first, second)[..., :2], np.minimum(first, second)[..., 2:]], axis=-1)


def has_pixels(areas: np.ndarray) -> np.ndarray:
    """Whether each area is not empty."""
    return (areas[..., 0] < areas[..., 2]) & (areas[..., 1] < areas[..., 3])


def overlaps_any(areas: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Whether each of ``areas`` overlaps any of ``others``."""
    return has_pixels(intersection(areas[:, None], others)).max(axis=1)

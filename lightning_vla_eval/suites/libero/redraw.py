"""Draws a frame from as few geoms as give the same pixels.

Software GL spends its time on LIBERO's hundreds of thousands of triangles. MuJoCo draws them all for each frame, and
twice where the stove's top mirrors them. Most are out of view, under the table, or where they were in the last frame.
"""

from collections.abc import Callable
from dataclasses import dataclass

import mujoco
import numpy as np

from lightning_vla_eval.suites.libero.projection import View, bounding_hull, has_pixels, intersection, overlaps_any
from lightning_vla_eval.suites.mujoco_changes import shown_rgba

#: ``draw(left_out, reflect)``: a frame without these geoms, and with or without reflections.
Draw = Callable[[np.ndarray, bool], np.ndarray]

# An object at rest trembles by about 1e-16, which GL's single precision keeps only in entries next to zero.
_AT_REST = 1e-12
_LEAST_TABLE_HALF_WIDTH = 0.2


@dataclass
class LastFrame:
    """One camera's last frame of one episode, and what it showed.

    Attributes:
        setting: the poses of the camera and the markers.
        poses, areas: of each geom, and where it appeared directly and in the mirror.
    """

    pixels: np.ndarray
    setting: np.ndarray
    poses: np.ndarray
    areas: np.ndarray


class Redrawer:
    """Redraws only the areas of one camera's frame that have changed since an episode's last one.

    It relies on what LIBERO's scenes hold: no shadows, and no mirror but a box.

    Args:
        groups: for each geom group, whether it is drawn.
        camera: its id.
        size: the frame's side, in pixels.
    """

    def __init__(self, model: mujoco.MjModel, groups: np.ndarray, camera: int, size: int) -> None:
        self._model, self._camera, self._size = model, camera, size
        alpha = np.array([shown_rgba(model, geom)[3] for geom in range(model.ngeom)])
        self._geoms = geoms = np.flatnonzero(groups[model.geom_group].astype(bool) & (alpha != 0))
        self._corners = np.stack([bounding_hull(model, geom) for geom in geoms.tolist()])
        boxes = geoms[(model.geom_type[geoms] == mujoco.mjtGeom.mjGEOM_BOX) & (alpha[geoms] == 1)]
        # MuJoCo makes a mirror of the first that reflects, and of no other.
        reflecting = (model.geom_matid[boxes] >= 0) & (model.mat_reflectance[model.geom_matid[boxes]] > 0)
        self._mirror = next(iter(boxes[reflecting]), None)
        is_wide = (model.geom_size[boxes, :2] > _LEAST_TABLE_HALF_WIDTH).all(axis=1)
        self._tables = boxes[is_wide & (model.geom_quat[boxes, 0] == 1)]

    def blank(self) -> LastFrame:
        """What an episode starts with, so that its first frame is drawn whole."""
        geoms, pixels = len(self._geoms), np.zeros((self._size, self._size, 3), dtype=np.uint8)
        return LastFrame(pixels, np.empty(0), np.zeros((geoms, 12), np.float32), np.zeros((2, geoms, 4), int))

    def render(self, data: mujoco.MjData, draw: Draw, last: LastFrame) -> np.ndarray:
        """Bring ``last`` up to date, and give its pixels, bottom row first."""
        view = View(self._model, data, self._camera, self._size)
        rotations, positions = data.geom_xmat[self._geoms], data.geom_xpos[self._geoms]
        hulls = self._corners @ rotations.reshape(-1, 3, 3).transpose(0, 2, 1) + positions[:, None]
        direct = view.areas(hulls)
        if self._mirror is None:
            mirror_area, mirrored = np.zeros(4, dtype=int), np.zeros_like(direct)
        else:
            (mirror_area,) = direct[self._geoms == self._mirror]
            mirrored = intersection(view.reflections(hulls, self._mirror), mirror_area)
        stale = self._stale_areas(view, data, last, np.hstack([rotations, positions]), np.stack([direct, mirrored]))
        for areas, reflect in ((stale, False), (intersection(stale, mirror_area), True)):
            if not len(areas := areas[has_pixels(areas)]):
                continue
            needed = overlaps_any(direct, areas)
            for table in self._tables:
                if view.is_filled_by_top(areas, table):
                    needed &= overlaps_any(view.areas_above(hulls, table), areas)
            if reflect:
                needed |= overlaps_any(mirrored, areas)
            # The mirror stays, or MuJoCo would make one of the next box.
            drawn = draw(self._geoms[~needed & (self._geoms != self._mirror)], reflect)
            for left, bottom, right, top in areas.tolist():
                last.pixels[bottom:top, left:right] = drawn[bottom:top, left:right]
        return last.pixels

    def _stale_areas(
        self, view: View, data: mujoco.MjData, last: LastFrame, poses: np.ndarray, areas: np.ndarray
    ) -> np.ndarray:
        """Where each geom that has moved was and is; or the whole frame, where the camera or a marker has changed."""
        markers = self._model.site_rgba[:, 3] > 0  # the stove's flame is one
        parts = (
            data.cam_xpos[self._camera],
            data.cam_xmat[self._camera],
            data.site_xpos[markers],
            data.site_xmat[markers],
        )
        setting = np.concatenate([part.ravel() for part in parts])
        is_new = not np.array_equal(setting, last.setting)
        moved = (np.abs(poses.astype(np.float32) - last.poses) > _AT_REST).any(axis=1) | is_new
        stale = np.concatenate([last.areas[:, moved], areas[:, moved]]).reshape(-1, 4)
        last.setting, last.poses[moved], last.areas = setting, poses[moved], areas
        return view.whole[None] if is_new else stale

"""The tabletop's MuJoCo model, and the environment that steps it."""

from functools import cache
from typing import Literal, cast

import mujoco
import numpy as np

from lightning_vla_eval.sim import Condition, Environment, Observation, Scene, Start, fingerprint
from lightning_vla_eval.suites.tabletop.camera import MOVING, Camera
from lightning_vla_eval.suites.tabletop.task import (
    TABLE_HALF_WIDTH,
    ZONE_CENTRES,
    ZONE_RADIUS,
    TabletopCondition,
    draw_layout,
    instruction,
)

PUCK_HALF_HEIGHT = 0.01
PHYSICS_STEPS = 20
MAX_STEPS = 120
IMAGE_SIZE = 64
CLIP_SIZE = 160


@cache
def build_model(puck_radius: float, pusher_radius: float) -> mujoco.MjModel:
    """The MuJoCo model for these radii, in metres.

    Geoms come in the order table, zones, pusher, pucks. ``qpos`` is the pusher's two values, then each puck's seven.
    """
    zones = "".join(
        f'<geom type="cylinder" size="{ZONE_RADIUS} 0.0002" pos="{centre.real} {centre.imag} 0" '
        'contype="0" conaffinity="0"/>'
        for centre in ZONE_CENTRES
    )
    puck = f"""
        <body pos="0 0 {PUCK_HALF_HEIGHT}">
          <freejoint/>
          <geom type="cylinder" size="{puck_radius} {PUCK_HALF_HEIGHT}" mass="0.1" group="{MOVING}"/>
        </body>"""
    # The pusher is a ball at the pucks' mid height that passes through the table: MuJoCo collides a ball with a
    # cylinder in closed form. A force against joint damping is a velocity servo that Euler integrates implicitly.
    return mujoco.MjModel.from_xml_string(f"""
    <mujoco model="tabletop">
      <size memory="256K"/>
      <option timestep="0.005"/>
      <default>
        <geom friction="0.4"/>
        <motor gear="100"/>
      </default>
      <worldbody>
        <geom type="plane" size="{TABLE_HALF_WIDTH} {TABLE_HALF_WIDTH} 0.01" contype="0"/>
        {zones}
        <body pos="0 0 {PUCK_HALF_HEIGHT}">
          <joint name="x" type="slide" axis="1 0 0" damping="100" range="{-TABLE_HALF_WIDTH} {TABLE_HALF_WIDTH}"/>
          <joint name="y" type="slide" axis="0 1 0" damping="100" range="{-TABLE_HALF_WIDTH} {TABLE_HALF_WIDTH}"/>
          <geom type="sphere" size="{pusher_radius}" mass="1" contype="0" group="{MOVING}"/>
        </body>
        {puck * 3}
      </worldbody>
      <actuator>
        <motor joint="x"/>
        <motor joint="y"/>
      </actuator>
    </mujoco>""")


@cache
def _camera(condition: TabletopCondition, size: int) -> Camera:
    return Camera(build_model(condition.puck_radius, condition.pusher_radius), condition, size)


class TabletopEnvironment(Environment):
    """The tabletop's simulator. ``model`` and ``data`` are MuJoCo's, and exist from the first reset on."""

    action_low = -np.ones(2)
    action_high = np.ones(2)

    def __init__(self, true_state: bool = False) -> None:
        self._gives_true_state = true_state
        self.model: mujoco.MjModel = None

    def reset(self, scene: Scene, condition: Condition) -> Start:
        self._condition = condition = cast(TabletopCondition, condition)
        model = build_model(condition.puck_radius, condition.pusher_radius)
        if model is not self.model:
            self.model, self.data = model, mujoco.MjData(model)
            # Kept, as each look-up on MjData builds a new view.
            self._qpos, self._ctrl, self._warnings = self.data.qpos, self.data.ctrl, self.data.warning.number
        mujoco.mj_resetData(model, self.data)
        layout = draw_layout(scene, condition)
        for address, point in zip((0, 2, 9, 16), (layout.pusher, *layout.pucks), strict=True):
            self._qpos[address : address + 2] = point.real, point.imag
        self._target = self._qpos[2 + 7 * layout.target :][:2]
        self._goal = ZONE_CENTRES[layout.zone]
        self._start_distance = self._distance()
        # One stream for every sigma, so that the episodes of a sweep are matched.
        self._jitter = scene.rng("jitter") if condition.camera_jitter else None
        self._shake_camera()
        sentence = instruction(condition.wording, layout.template, layout.target, layout.zone)
        return Start(sentence, fingerprint(self._qpos), MAX_STEPS, solved=self._start_distance <= ZONE_RADIUS)

    def step(self, action: np.ndarray) -> Literal["success", "failure"] | None:
        self._ctrl[:] = [min(max(value, -1.0), 1.0) * self._condition.pusher_speed for value in action.tolist()]
        mujoco.mj_step(self.model, self.data, PHYSICS_STEPS)
        self._shake_camera()
        # After a blow-up MuJoCo only warns, and puts the bodies back in their default pose.
        if any(self._warnings.tolist()):
            return "failure"
        if self._distance() <= ZONE_RADIUS:
            return "success"
        return "failure" if max(map(abs, self._target.tolist())) > TABLE_HALF_WIDTH else None

    def observe(self) -> Observation:
        observation = {
            "observation.images.top": self._render(IMAGE_SIZE),
            "observation.state": self._qpos[:2].astype(np.float32),
        }
        if self._gives_true_state:
            observation["observation.environment_state"] = self.true_state()
        return observation

    def true_state(self) -> np.ndarray:
        """The 13 values of ``observation.environment_state``, in metres.

        They are x and y of the pusher, the target puck and its zone; the distance at which pusher and puck touch;
        then x and y of the red, green and blue pucks.
        """
        touching = self._condition.puck_radius + self._condition.pusher_radius
        pucks = self._qpos[2:].reshape(3, 7)[:, :2].ravel()
        parts = self._qpos[:2], self._target, (self._goal.real, self._goal.imag, touching), pucks
        return np.concatenate(parts, dtype=np.float32)

    def progress(self) -> float:
        if any(self._warnings.tolist()):
            return 0.0
        carried = (self._start_distance - self._distance()) / (self._start_distance - ZONE_RADIUS)
        # Nearing the puck counts a little, to rank policies that never move it.
        nearness = 1 - abs(complex(*self._qpos[:2]) - complex(*self._target)) / (3 * TABLE_HALF_WIDTH)
        return 0.9 * max(carried, 0.0) + 0.1 * nearness

    def frame(self) -> np.ndarray:
        return self._render(CLIP_SIZE)

    def _render(self, size: int) -> np.ndarray:
        mujoco.mj_kinematics(self.model, self.data)  # mj_step leaves the poses one physics step behind
        camera = _camera(self._condition, size)
        return camera.render(self.data) if self._jitter is None else camera.render_every_ray(self.data, self._shift)

    def _shake_camera(self) -> None:
        if self._jitter is not None:
            self._shift = (self._condition.camera_jitter * self._jitter.standard_normal(2)).tolist()

    def _distance(self) -> float:
        return abs(complex(*self._target.tolist()) - self._goal)

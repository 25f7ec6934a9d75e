"""A script that renders one frame on each device of the GL backend it is given, and prints those that work."""

import ctypes
import json
import os
import sys
from importlib import import_module
from typing import Any

_EGL_CUDA_DEVICE_NV = 0x323A


def _render(backend: Any) -> str:
    """The renderer's name, once it has drawn a lit ball."""
    mujoco = import_module("mujoco")
    model = mujoco.MjModel.from_xml_string('<mujoco><worldbody><geom size="1"/></worldbody></mujoco>')
    model.vis.quality.shadowsize = 0
    data = mujoco.MjData(model)
    mujoco.mj_forward(model, data)
    with mujoco.Renderer(model, 16, 16) as renderer:
        renderer.update_scene(data)
        if not renderer.render().any():
            raise RuntimeError(f"{backend.__name__} draws black frames")
        gl = import_module("OpenGL.GL")
        return str(gl.glGetString(gl.GL_RENDERER).decode())


def _cuda_number(egl: Any, device: Any) -> int | None:
    """CUDA's number for an EGL device, or None: NVIDIA's driver gives it only for CUDA_VISIBLE_DEVICES."""
    address = egl.eglGetProcAddress("eglQueryDeviceAttribEXT")
    if not address:
        return None
    query = ctypes.CFUNCTYPE(ctypes.c_uint, ctypes.c_void_p, ctypes.c_int, ctypes.POINTER(ctypes.c_ssize_t))(address)
    number = ctypes.c_ssize_t()
    answered = query(ctypes.cast(device, ctypes.c_void_p), _EGL_CUDA_DEVICE_NV, ctypes.byref(number))
    return number.value if answered else None


def main(name: str) -> None:
    """Print a line of JSON for each device of the backend ``name`` that renders."""
    os.environ["MUJOCO_GL"] = name
    backend: Any = import_module(f"mujoco.{name}")
    if name != "egl":
        print(json.dumps({"backend": name, "renderer": _render(backend)}))
        return
    devices = backend.EGL.eglQueryDevicesEXT()
    print(f"EGL lists {len(devices)} devices", file=sys.stderr)
    for number, device in enumerate(devices):
        os.environ["MUJOCO_EGL_DEVICE_ID"], backend.EGL_DISPLAY = str(number), None
        try:
            found = {"renderer": _render(backend), "device": number, "cuda": _cuda_number(backend.EGL, device)}
        except Exception as error:
            print(f"device {number}: {' '.join(str(error).split())}", file=sys.stderr)
        else:
            print(json.dumps({"backend": name, **found}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])

"""Finds LIBERO without importing it, and imports it without its side effects."""

import io
import sys
from contextlib import redirect_stdout
from functools import cache
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from lightning_vla_eval.suites.gl import environment

_HOW_TO_INSTALL = 'Install the `libero` extra: pip install ".[libero]" in a checkout of lightning-vla-eval.'
_ASSET_FOLDERS = ("articulated_objects", "scenes", "stable_hope_objects", "stable_scanned_objects", "textures")


def package_folder() -> Path:
    """Where LIBERO keeps its task files and init states."""
    spec = find_spec("libero")
    for place in (spec.submodule_search_locations or ()) if spec else ():
        if (Path(place) / "libero" / "bddl_files").is_dir():
            return Path(place) / "libero"
    raise ImportError(f"LIBERO is not installed. {_HOW_TO_INSTALL}")


def check_installation() -> Path:
    """Refuse a missing LIBERO, and library versions that would change its results. Returns its folder."""
    folder = package_folder()
    for name in ("hf-libero", "robosuite"):
        if not any(metadata.distributions(name=name)):
            raise ImportError(f"LIBERO needs {name}, which is not installed. {_HOW_TO_INSTALL}")
    check_versions(metadata.version("mujoco"), metadata.version("robosuite"))
    return folder


def check_versions(mujoco: str, robosuite: str) -> None:
    """Refuse versions of MuJoCo and robosuite whose physics differ from those of the published results."""
    if mujoco.split(".")[:2] != ["3", "3"]:
        raise ImportError(
            f"LIBERO needs MuJoCo 3.3, got {mujoco}. From 3.4 on its objects come to rest elsewhere, so that rates "
            'cannot be compared with published ones. Run: pip install "mujoco>=3.3,<3.4"'
        )
    if robosuite != "1.4.0":
        raise ImportError(f"LIBERO needs robosuite 1.4.0, got {robosuite}. Run: pip install robosuite==1.4.0")


def check_assets() -> Path:
    """Refuse missing meshes and textures. Returns their folder: beside LIBERO's code, or in its download cache."""
    local = package_folder() / "assets"
    folder = local if local.exists() else Path.home() / ".cache" / "libero" / "assets"
    if missing := [name for name in _ASSET_FOLDERS if not (folder / name).is_dir()]:
        raise FileNotFoundError(
            f"LIBERO's assets are missing: {folder} lacks {', '.join(missing)}. LIBERO downloads them on first use. "
            "Delete what is there and run again on a machine with internet access, or copy that folder from one."
        )
    return folder


@cache
def import_environments(backend: str) -> ModuleType:
    """LIBERO's ``env_wrapper``, with its assets in place. robosuite binds to the GL ``backend`` as it is imported."""
    import fcntl

    check_installation()
    _silence_robosuite()
    # robosuite takes EGL's device numbers for CUDA's, and refuses one that is not in CUDA_VISIBLE_DEVICES.
    variables = {"MUJOCO_GL": backend, "PYOPENGL_PLATFORM": None, "MUJOCO_EGL_DEVICE_ID": None}
    # Without a terminal, the first import asks no questions.
    with environment(variables), redirect_stdout(io.StringIO()):
        libero = import_module("libero.libero")
        with Path(libero.config_file).open() as lock:
            if not (package_folder() / "assets").exists():
                fcntl.flock(lock, fcntl.LOCK_EX)  # or LIBERO takes another worker's partial download for a whole one
            libero.get_assets_path()
        check_assets()
        return import_module("libero.libero.envs.env_wrapper")


def _silence_robosuite() -> None:
    """Stand in for robosuite's private settings, without which it warns and logs to a shared file in /tmp."""
    spec = find_spec("robosuite")
    if spec and spec.origin and not Path(spec.origin).with_name("macros_private.py").exists():
        settings = ModuleType("robosuite.macros_private")
        vars(settings).update(FILE_LOGGING_LEVEL=None)
        sys.modules.setdefault(settings.__name__, settings)

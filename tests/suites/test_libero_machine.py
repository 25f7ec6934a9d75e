"""What LIBERO asks of the machine. None of it needs LIBERO."""

import pytest

from lightning_vla_eval.suites import gl
from lightning_vla_eval.suites.gl import Display, best_display, choose_display
from lightning_vla_eval.suites.libero import install
from lightning_vla_eval.suites.libero.install import check_versions
from lightning_vla_eval.suites.libero.memory import free_bytes

OSMESA, MESA_EGL = Display("osmesa", "llvmpipe (LLVM 15)"), Display("egl", "llvmpipe (LLVM 15)", device=3)
# EGL numbers its devices in another order than CUDA, and lists those that CUDA_VISIBLE_DEVICES hides.
GPUS = [Display("egl", "NVIDIA", 0, cuda=1), Display("egl", "NVIDIA", 1), Display("egl", "NVIDIA", 2, cuda=0)]


@pytest.fixture
def machine(monkeypatch):
    for name in ("MUJOCO_GL", "MUJOCO_EGL_DEVICE_ID", "LOCAL_RANK", "SLURM_LOCALID"):
        monkeypatch.delenv(name, raising=False)
    found = {"egl": [*GPUS, MESA_EGL], "osmesa": [OSMESA]}
    monkeypatch.setattr(gl, "BACKENDS", tuple(found))
    monkeypatch.setattr(gl, "probe", found.get)
    return found


def test_each_rank_renders_on_its_own_gpu(machine, monkeypatch):
    assert choose_display().variables() == {"MUJOCO_GL": "egl", "PYOPENGL_PLATFORM": "egl", "MUJOCO_EGL_DEVICE_ID": "2"}
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert choose_display().device == 0


def test_a_worker_takes_the_choice_without_probing(machine, monkeypatch):
    for name, value in gl.worker_variables().items():
        monkeypatch.setenv(name, value)
    machine.clear()
    assert choose_display() == GPUS[2]


def test_missing_assets_are_named_with_a_remedy(tmp_path, monkeypatch):
    monkeypatch.setattr(install, "package_folder", lambda: tmp_path)
    (tmp_path / "assets" / "scenes").mkdir(parents=True)
    with pytest.raises(FileNotFoundError, match=r"lacks articulated_objects, stable_hope_objects.*internet access"):
        install.check_assets()


def test_any_gpu_comes_before_osmesa_and_that_before_egl_on_the_cpu():
    assert best_display([MESA_EGL, OSMESA, GPUS[1]], 0) == GPUS[1]
    assert best_display([MESA_EGL, OSMESA], 0) == OSMESA


def test_the_users_variables_overrule_the_choice(machine, monkeypatch):
    monkeypatch.setenv("MUJOCO_EGL_DEVICE_ID", "1")
    assert choose_display() == GPUS[1]
    monkeypatch.setenv("MUJOCO_EGL_DEVICE_ID", "9")
    with pytest.raises(RuntimeError, match="is 9, but the EGL devices that work are"):
        choose_display()
    monkeypatch.setenv("MUJOCO_GL", "osmesa")
    assert choose_display() == OSMESA


def test_where_nothing_renders_the_error_says_why_and_what_to_install(machine):
    machine.update(egl="no driver", osmesa="no library")
    with pytest.raises(RuntimeError, match=r"egl: no driver; osmesa: no library.*apt-get install libosmesa6"):
        choose_display()


def test_a_backend_that_breaks_gives_its_reason():
    assert "MUJOCO_GL: crayon" in gl.probe("crayon")


@pytest.mark.parametrize("mujoco", ["3.2.7", "3.4.0", "3.30.0", "4.3.0"])
def test_a_mujoco_with_other_physics_is_refused(mujoco):
    check_versions("3.3.7", "1.4.0")
    with pytest.raises(ImportError, match=f"needs MuJoCo 3.3, got {mujoco}"):
        check_versions(mujoco, "1.4.0")


@pytest.mark.parametrize(("limit", "free"), [("max", 8_192_000), ("5000", 4000)])
def test_free_memory_respects_a_jobs_limit(tmp_path, limit, free):
    files = {
        "proc/meminfo": "MemTotal: 9000 kB\nMemAvailable: 8000 kB\n",
        "proc/self/cgroup": "0::/job/step\n",
        "sys/fs/cgroup/job/memory.max": limit,
        "sys/fs/cgroup/job/memory.stat": "anon 1000\nfile 3000\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_bytes(tmp_path) == free

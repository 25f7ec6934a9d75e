"""Our requests and answers against openpi's own client, which setup.sh installs."""

import numpy as np
import pytest
import torch

from lightning_vla_eval import RemotePolicy
from tests.servers import serving

pytest.importorskip("openpi_client", reason="openpi-client is not installed: run tests/gym_envs/setup.sh")
from openpi_client import image_tools, msgpack_numpy


@pytest.mark.parametrize("size", [(256, 256), (224, 224), (360, 481), (101, 64)])
def test_a_libero_request_has_the_bytes_that_openpi_would_send(size):
    rng = np.random.default_rng(0)
    scene, wrist = rng.integers(0, 256, (2, *size, 3), np.uint8)
    state, chunk = rng.random(8, np.float32), rng.random((10, 7))
    observation = {
        "observation.images.image": torch.from_numpy(scene).movedim(-1, 0)[None] / 255,  # as in a rollout
        "observation.images.image2": torch.from_numpy(wrist).movedim(-1, 0)[None],  # as in some datasets
        "observation.state": torch.from_numpy(state)[None],
        "task": ["pick up the milk"],
    }
    expected = {
        "observation/image": image_tools.resize_with_pad(scene, 224, 224),
        "observation/wrist_image": image_tools.resize_with_pad(wrist, 224, 224),
        "observation/state": state,
        "prompt": "pick up the milk",
    }
    answer = msgpack_numpy.packb({"actions": chunk, "state": state, "policy_timing": {"infer_ms": np.float32(1)}})
    with (
        serving(lambda _: answer, msgpack_numpy.packb({"reset_pose": state}), decode=bytes) as server,
        RemotePolicy(server.url, inputs="openpi_libero") as policy,
    ):
        assert torch.equal(policy.sample_chunks(policy.encode(observation), 1)[0, 0], torch.from_numpy(chunk).float())
    assert server.requests == [msgpack_numpy.packb(expected)]

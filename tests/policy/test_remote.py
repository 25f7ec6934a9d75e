import logging
import socket
import threading
from itertools import count

import msgpack
import numpy as np
import pytest
import torch

from lightning_vla_eval import Evaluator, RemotePolicy, SamplerPolicy
from lightning_vla_eval._arguments import InputError
from tests.servers import Die, actions, serving
from tests.toys import CHUNK, held_out, slider

STATE, KEY = "observation.state", "sesame-123"


def draw(policy, rows=3, samples=1):
    return policy.sample_chunks(policy.encode({STATE: torch.arange(float(rows))[:, None]}), samples)


def echo(request):
    return actions(np.full(CHUNK, request[STATE][0]))


def die(_):
    raise Die


def test_a_served_policy_gets_the_scores_and_episodes_of_the_same_policy_in_this_process():
    local = SamplerPolicy(lambda observation: observation[STATE][:, :1, None].expand(-1, *CHUNK))
    evaluator = Evaluator(dataloader=held_out(), rollouts=slider(), num_samples=2)
    with serving(echo) as server, RemotePolicy(server.url) as remote, evaluator, pytest.warns(UserWarning):
        served, expected = evaluator.evaluate(remote), evaluator.evaluate(local)
    assert served.scores == expected.scores and served.episodes == expected.episodes
    assert {each.outcome for each in served.episodes} == {"success", "timeout"}
    image = server.requests[-1]["observation.images.side"]
    assert (image.shape, image.dtype, image.max(), server.requests[-1]["prompt"]) == (
        (4, 8, 3),
        "uint8",
        255,
        "slide a",
    )


def test_requests_are_in_flight_together_on_all_servers_and_keep_their_rows():
    all_there = threading.Barrier(6, timeout=60)

    def answer(request):
        all_there.wait()
        return echo(request)

    with serving(answer) as one, serving(answer) as other, RemotePolicy([one.url, other.url], in_flight=3) as policy:
        assert draw(policy, rows=6, samples=2)[:, :, 0, 0].tolist() == [[row, row] for row in range(6)]
    assert len(one.requests) == len(other.requests) == 6


def test_servers_that_describe_themselves_differently_cost_a_warning():
    with (
        serving(echo, {"step": 1}) as one,
        serving(echo, {"step": 2}) as other,
        RemotePolicy([one.url, other.url]) as policy,
        pytest.warns(UserWarning, match="different metadata"),
    ):
        assert policy.metadata() == {"step": 1}


FAULTS = {
    "closed the connection": die,
    "reported an error: KeyError: 'state'": lambda _: "Traceback:\n  File x\nKeyError: 'state'\n",
    r"reported an error: \*\*\* is wrong": lambda _: f"{KEY} is wrong\x1b" + 9999 * "x",
    "not msgpack": lambda _: b"\xc1",
    "a list in place of a map": lambda _: msgpack.packb([1]),
    r"without 'actions', whose keys are \['action'\]": lambda _: msgpack.packb({"action": 1}),
    r"shape \(1, 4, 1\) in place of": lambda _: actions(np.zeros((1, *CHUNK))),
    r"shape \(0, 1\) in place of": lambda _: actions(np.zeros((0, 1))),
    r"shape \(3, 1\), after others of shape \(4, 1\)": lambda _: actions(np.zeros((3, 1))),
    "not an array of numbers(?#objects)": lambda _: actions(np.ones(CHUNK), dtype="|O"),
    "not an array of numbers(?#text)": lambda _: actions(np.full(CHUNK, "a")),
    "not an array of numbers(?#too few bytes)": lambda _: actions(np.ones(CHUNK), shape=(10**9, 10**9)),
    "not an array of numbers(?#none)": lambda _: msgpack.packb({"actions": None}),
    "over 16 MB": lambda _: bytes(2**24 + 1),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_costs_one_line_and_the_next_call_connects_anew(message):
    answers = [echo]
    with serving(lambda request: answers[-1](request)) as server, RemotePolicy(server.url, api_key=KEY) as policy:
        before = draw(policy)
        answers.append(FAULTS[message])
        with pytest.raises(ConnectionError, match=f"The policy server at {server.url} .*{message}") as caught:
            draw(policy, rows=9)
        assert str(caught.value).isprintable() and len(str(caught.value)) < 400
        answers.append(echo)
        assert torch.equal(draw(policy), before)


@pytest.mark.parametrize("size", [1, 2**22], ids=["it does not answer", "it does not read"])
def test_a_stalled_server_costs_the_timeout(size):
    done = threading.Event()

    def stall(link, request):
        if size > 1:
            link.recv_flow_control.acquire()  # its thread then takes nothing more from the socket
            threading.Thread(target=lambda: (done.wait(), link.recv_flow_control.release())).start()

    with serving(lambda _: None, process_request=stall) as server, RemotePolicy(server.url, in_flight=1) as policy:
        try:
            policy.metadata()
            policy._connections[0]._timeout = 0.1  # only now, so that a slow machine can still connect
            with pytest.raises(ConnectionError, match=r"no answer within the timeout of 0\.1 s"):
                policy.sample_chunks(policy.encode({STATE: torch.zeros(1, size, dtype=torch.float64)}), 1)
        finally:
            done.set()


def test_a_server_that_is_absent_or_is_something_else_is_named():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(ConnectionError, match=r"ws://127.0.0.1:\d+/ cannot be reached"):
            draw(RemotePolicy(f"ws://127.0.0.1:{unused.getsockname()[1]}/?token={KEY}"))
    with serving(lambda _: f"bad token={KEY}") as server, pytest.raises(ConnectionError, match=r"bad \*\*\*\.$"):
        draw(RemotePolicy(f"{server.url}/?token={KEY}"))
    with serving(echo, b"\x01") as server, pytest.raises(ConnectionError, match="in place of a map"):
        draw(RemotePolicy(server.url))


def test_the_key_goes_to_the_named_server_alone_and_into_no_log(caplog):
    caplog.set_level(logging.DEBUG)
    with serving(echo) as server, RemotePolicy(server.url, api_key=KEY) as policy:
        draw(policy)
        assert server.keys == {f"Api-Key {KEY}"} and KEY not in caplog.text + repr(vars(policy))

    def redirect(link, request):
        response = link.respond(307, "")
        response.headers["Location"] = other.url
        return response

    with serving(echo) as other, serving(echo, process_request=redirect) as server:
        with pytest.raises(ConnectionError, match="cannot be reached"):
            draw(RemotePolicy(server.url, api_key=KEY))
        assert not other.keys


def test_finished_episodes_are_handed_over_and_the_others_are_no_failures():
    calls, finished = count(), []
    with (
        serving(lambda request: actions(np.ones(CHUNK)) if next(calls) < 40 else die(request)) as server,
        Evaluator(rollouts=slider(conditions=[], episodes=30)) as evaluator,
        pytest.raises(ConnectionError),
    ):
        evaluator.evaluate(RemotePolicy(server.url), on_episode=finished.append)
    assert {each.outcome for each in finished} == {"success"}


@pytest.mark.parametrize(
    ("url", "options", "message"),
    [
        ([], {}, "must be ws://"),
        ("127.0.0.1:1", {}, "must be ws://"),
        ("ws://:1", {}, "must be ws://"),
        ("ws://127.0.0.1:port", {}, "must be ws://"),
        (f"ws://me:{KEY}@127.0.0.1:1", {}, "no user or password"),
        ("ws://127.0.0.1:1", {"api_key": f"{KEY}\n"}, "line breaks"),
        ("ws://127.0.0.1:1", {"inputs": "libero"}, "openpi_libero"),
        ("ws://127.0.0.1:1", {"in_flight": 0}, "in_flight"),
        ("ws://127.0.0.1:1", {"timeout": 0}, "timeout"),
    ],
)
def test_bad_arguments_are_refused_without_showing_a_secret(url, options, message):
    with pytest.raises(InputError, match=message) as caught:
        RemotePolicy(url, **options)
    assert KEY not in str(caught.value)


@pytest.mark.parametrize(
    ("inputs", "observation", "message"),
    [
        ("plain", torch.zeros(2, 3), "takes a dict"),
        ("plain", {"observation.images.a": -torch.ones(2, 3, 4, 4)}, r"must lie in \[0, 1\]"),
        ("openpi_libero", {STATE: torch.zeros(2, 8)}, "need observation.images.image, "),
        (lambda _: {"state": np.array([None])}, {STATE: torch.zeros(2, 8)}, "ndarray of object"),
    ],
)
def test_observations_that_cannot_be_sent_are_refused(inputs, observation, message):
    with pytest.raises(InputError, match=message):
        RemotePolicy("ws://127.0.0.1:1", inputs=inputs).encode(observation)

"""How hosts find each other, and how a group ends. The ranks are threads, and JAX is not joined."""

import contextlib
import os
import pickle
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from jax_engine import LLM, EngineDeadError, EngineOptions, JaxEngineError
from jax_engine.distributed import agreement, handshake, lobby, rendezvous
from jax_engine.distributed.group import Group
from jax_engine.distributed.link import Link, frame
from jax_engine.platforms import plugins
from jax_engine.platforms.hardware import Hardware
from jax_engine.utils.peers import SECRET_VARIABLE, Peers
from tests.support.helpers import refused
from tests.support.hosts import free_address
from tests.support.waiting import PATIENCE, eventually

GKE = {"TPU_WORKER_HOSTNAMES": "llm-0.llm,llm-0-1.llm", "TPU_WORKER_ID": "1"}


@pytest.mark.parametrize(
    ("variables", "options", "expected"),
    [
        ({}, {}, (None, 1, 0)),
        ({"TPU_WORKER_HOSTNAMES": "localhost", "TPU_WORKER_ID": "0"}, {}, (None, 1, 0)),
        (GKE, {}, ("llm-0.llm:8483", 2, 1)),
        (GKE | {"TPU_PROCESS_ADDRESSES": "a:8471,b:8471,c:8471"}, {}, ("a:8483", 3, 1)),
        (GKE, {"coordinator_address": "[::1]:7", "process_id": 0}, ("[::1]:7", 2, 0)),
        (GKE, {"num_processes": 1}, (None, 1, 0)),
    ],
)
def test_peers_come_from_options_and_then_from_gke(monkeypatch, variables, options, expected):
    monkeypatch.setattr(os, "environ", variables)
    assert EngineOptions(**options).peers() == expected


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"num_processes": 2}, "also give coordinator_address and process_id"),
        ({"process_id": 1}, "also give coordinator_address and num_processes"),
        ({"coordinator_address": "a", "num_processes": 2, "process_id": 2}, "less than"),
        ({"coordinator_address": "http://a:1"}, "HOST or HOST:PORT"),
        ({"coordinator_address": "a:0"}, "HOST or HOST:PORT"),
    ],
)
def test_options_that_make_no_group(options, cause):
    with refused(cause):
        EngineOptions(**options).peers()


def on_ranks(
    work, ranks=(0, 1, 2), sizes=(3, 3, 3), join_timeout=PATIENCE, address=None, secrets=None
):
    """Each rank's result, or its error's message."""
    address, groups = address or free_address(), []

    def run(rank, size, secret):
        peers = Peers(address, size, rank)
        try:
            links = rendezvous.meet(peers, join_timeout, secret)
            groups.append(group := Group(peers, links, PATIENCE))
            return work(group, rank)
        except JaxEngineError as error:
            return str(error)

    with ThreadPoolExecutor(len(ranks)) as threads:
        results = list(threads.map(run, ranks, sizes, secrets or [b""] * len(ranks)))
    for group in groups:
        group.leave()
    return results


def test_an_absent_rank_is_named_on_the_others():
    cause = "rank 1 did not join within join_timeout (2 seconds)"
    assert on_ranks(None, ranks=(0, 2), join_timeout=2) == [cause] * 2


def test_a_rank_takes_the_secret_from_its_environment(tiny_model, monkeypatch):
    monkeypatch.setenv(SECRET_VARIABLE, "theirs")
    with gathering() as address, refused(f"not have the same {SECRET_VARIABLE}", EngineDeadError):
        LLM(tiny_model, coordinator_address=address, num_processes=2, process_id=1)


def test_an_absent_leader_is_named(tiny_model):
    options = {"coordinator_address": free_address(), "num_processes": 2, "process_id": 1}
    with refused("rank 0 did not answer at 127.0.0.1.* within join_timeout", EngineDeadError):
        LLM(tiny_model, join_timeout=0.1, **options)


def test_ranks_that_disagree_about_the_group():
    assert on_ranks(None, ranks=(0, 1, 1)) == ["two processes have process_id=1"] * 3
    cause = "rank 1 has num_processes=2, and rank 0 has 3"
    assert on_ranks(None, ranks=(0, 1), sizes=(3, 2)) == [cause] * 2


def test_options_and_configs_are_compared():
    def options(group, rank):
        own = {"hf_token": f"secret {rank}", "download_dir": f"/{rank}", "process_id": rank}
        agreement.agree_on_options(group, EngineOptions(**own))
        agreement.agree_on_options(group, EngineOptions(seed=rank // 2))

    def config(group, rank):
        agreement.agree_on_config(group, {"a": {"x": 1, "y": 2}} | ({"b": 1} if rank else {}))

    assert on_ranks(options) == ["seed is 1 on rank 2, and 0 on rank 0"] * 3
    assert on_ranks(config) == ["the model's b is 1 on rank 1, and None on rank 0"] * 3


@pytest.mark.parametrize(
    ("first", "last", "cause"),
    [
        ({"jax": "1"}, {"jax": "2"}, "the version of jax is '2' on rank 2, and '1' on rank 0"),
        ({"libtpu": "1"}, {}, "the version of libtpu is None on rank 2, and '1' on rank 0"),
        ({}, {"XLA_FLAGS": "--a"}, "--a in XLA_FLAGS is 'set' on rank 2, and None on rank 0"),
        (
            {"LIBTPU_INIT_ARGS": "--a=1 --b=2"},
            {"LIBTPU_INIT_ARGS": "--a=1 --b=3"},
            "--b in LIBTPU_INIT_ARGS is '3' on rank 2, and '2' on rank 0",
        ),
        ({"XLA_FLAGS": "--a=1 --b"}, {"XLA_FLAGS": "--b  --xla_dump_to=here --a=1"}, None),
    ],
)
def test_compilers_and_their_flags_are_compared(monkeypatch, first, last, cause):
    host = threading.local()
    monkeypatch.setattr(plugins, "version_of", lambda name: host.facts.get(name))
    variables = SimpleNamespace(getenv=lambda name, default: host.facts.get(name, default))
    monkeypatch.setattr(agreement, "os", variables)

    def work(group, rank):
        host.facts = last if rank == 2 else first
        agreement.agree_on_options(group, EngineOptions())

    assert on_ranks(work) == [cause] * 3


def test_all_plan_for_the_fullest_host():
    empty = Hardware(platform="tpu", name="chip", devices=12, memory_bytes=100, host_bytes=50)
    hosts = [empty, replace(empty, held_bytes=30), replace(empty, host_bytes=20)]
    planned = on_ranks(lambda group, rank: agreement.tightest_hardware(group, hosts[rank]))
    assert planned == [replace(empty, held_bytes=30, host_bytes=20, hosts=3)] * 3


def test_a_followers_failure_reaches_the_other_followers():
    def work(group, rank):
        if rank == 2:
            group.fail("rank 2 is out of memory")
        group.all_gather(None)

    assert on_ranks(work) == ["rank 2 is out of memory"] * 3


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def pickled(value):
    data = pickle.dumps(value, protocol=5)
    return struct.pack("<Q", len(data)) + data


def connected(address):
    """To a leader that may not listen yet."""
    made = []

    def connect():
        with contextlib.suppress(ConnectionRefusedError):
            made.append(socket.create_connection(rendezvous.resolve(address)[1], PATIENCE))
        return made

    eventually(connect)
    return made[0]


def greeted(address, rank, size, secret=b""):
    link = Link(connected(address), PATIENCE)
    handshake.greet(link, Peers(address, size, rank), secret)
    return link


@contextlib.contextmanager
def gathering(secret=b"", size=2):
    """The address of a leader that waits. After the block, the group must still form."""
    address = free_address()

    def run(ranks):
        sizes, secrets = [size] * len(ranks), [secret] * len(ranks)
        return on_ranks(Group.all_gather, ranks, sizes, address=address, secrets=secrets)

    with ThreadPoolExecutor(1) as thread:
        leader = thread.submit(run, [0])
        try:
            yield address
        finally:
            results = run(range(1, size)) + leader.result()
        assert results == [list(range(size))] * size


@pytest.mark.parametrize("secret", [b"", b"ours"])
def test_strangers_at_the_port_are_dropped_and_run_no_code(tmp_path, secret):
    with contextlib.ExitStack() as stack, gathering(secret) as address:
        for data in (
            b"",
            b"GET / HTTP/1.1\r\n\r\n",
            pickled(MakesAFolder(str(tmp_path / "made"))),
            pickled(np.array([None], object)),
            pickled(("jax-engine", 1, 5)),
            struct.pack("<Q", 2**63) + bytes(1000),
        ):
            stack.enter_context(connected(address)).sendall(data)  # This one stays.
            with connected(address) as hasty:  # This one resets its connection.
                hasty.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                hasty.sendall(data)
    assert not (tmp_path / "made").exists()


def test_a_crowd_of_silent_strangers_is_bounded_and_holds_nobody_up():
    with contextlib.ExitStack() as stack, gathering() as address:
        crowd = [stack.enter_context(connected(address)) for _ in range(lobby.SPARE_PLACES + 9)]
        assert crowd[0].makefile("rb").read().startswith(b"jax-engine")  # Reads until it is closed.


@pytest.mark.parametrize("theirs", [b"", b"theirs"])
def test_a_well_formed_greeting_needs_the_secret(theirs, caplog):
    with gathering(b"ours") as address:
        for rank, size in ((1, 2), (1, 3), (7, 9)):
            results = on_ranks(None, [rank], [size], address=address, secrets=[theirs])
            assert results == [f"rank 0 at {address} does not have the same {SECRET_VARIABLE}"]
    assert caplog.text.count("was turned away") == 1


@pytest.mark.parametrize("secrets", [(b"ours", b"theirs"), (b"ours", b""), (b"", b"theirs")])
def test_ranks_with_different_secrets_both_say_so(secrets):
    leaders, followers = on_ranks(None, (0, 1), (2, 2), join_timeout=2, secrets=secrets)
    assert leaders.startswith("rank 1 did not join")
    assert all(f"does not have the same {SECRET_VARIABLE}" in each for each in (leaders, followers))


def test_the_secret_is_not_sent_and_a_recording_fools_neither_side():
    secret, heard = b"a secret of some length", []

    def relay(source, destination, size):
        heard.append(source.recv(size, socket.MSG_WAITALL))
        destination.sendall(heard[-1])

    def follow():
        return on_ranks(None, [1], [3], address=f"127.0.0.1:{port}", secrets=[secret])[0]

    with (
        socket.create_server(("127.0.0.1", 0)) as tap,
        ThreadPoolExecutor(1) as thread,
        gathering(secret, size=3) as address,
    ):
        port = tap.getsockname()[1]
        follower = thread.submit(follow)
        with tap.accept()[0] as down, connected(address) as up:
            up.settimeout(None)  # Or MSG_WAITALL would not wait.
            relay(up, down, len(handshake.new_challenge()))
            relay(down, up, handshake.GREETING_BYTES)
            relay(up, down, len(handshake.REFUSAL))
        assert (
            "rank 0 was lost while the group gathered" in follower.result()
        )  # It had been let in.
        assert secret not in b"".join(heard)
        challenge, greeting, reply = heard

        with connected(address) as impostor:
            impostor.sendall(greeting)
            assert impostor.makefile("rb").read().endswith(handshake.REFUSAL)
        follower = thread.submit(follow)
        with tap.accept()[0] as impostor:
            impostor.sendall(challenge + reply)
            assert f"does not have the same {SECRET_VARIABLE}" in follower.result()


def test_without_a_secret_strays_that_leave_or_cannot_belong_end_nothing(monkeypatch):
    monkeypatch.setattr(rendezvous, "_OBJECTION_SECONDS", PATIENCE)
    with contextlib.ExitStack() as stack, gathering(size=3) as address:
        for rank, size in ((0, 3), (3, 3), (7, 9)):
            link = stack.enter_context(contextlib.closing(greeted(address, rank, size)))
            assert f"has process_id={rank} and num_processes={size}" in link.receive(1000)
        for rank, size in ((1, 3), (1, 3), (2, 5)):
            with contextlib.closing(greeted(address, rank, size)) as link:
                link.socket.shutdown(socket.SHUT_WR)
                assert link.socket.recv(1) == b""  # The leader has seen it go.


def test_a_stray_that_stays_is_turned_away_once_the_group_is_whole(monkeypatch):
    monkeypatch.setattr(rendezvous, "_OBJECTION_SECONDS", PATIENCE)
    with gathering() as address:
        stray = greeted(address, 1, 5)
    with contextlib.closing(stray):
        assert stray.receive(1000) == "rank 1 has num_processes=5, and rank 0 has 2"


def test_a_follower_that_is_dropped_tries_again_and_names_another_protocol():
    with socket.create_server(("127.0.0.1", 0)) as other, ThreadPoolExecutor(1) as thread:
        address = f"127.0.0.1:{other.getsockname()[1]}"
        follower = thread.submit(on_ranks, None, [1], [2], address=address)
        other.settimeout(PATIENCE)
        other.accept()[0].close()
        with other.accept()[0] as connection:
            connection.sendall(b"220 A mail server is ready\r\n")
            assert "does not speak this version of jax-engine's protocol" in follower.result()[0]


@pytest.mark.parametrize(
    ("sender", "data", "cause"),
    [
        (1, pickled(np.array([None], object)), "it sent a message that cannot be read"),
        (1, struct.pack("<Q", 2**30), "it sent a message of 1073741824 bytes"),
        (0, struct.pack("<Q", 2**63), "it sent a message of 9223372036854775808 bytes"),
        (0, struct.pack("<Q", 2**39), "its connection closed"),
        *(
            (1, frame(message), "it sent a message of no known kind")
            for message in (7, [], ["data"], ["failure", None], [np.ones(2), 1])
        ),
    ],
    ids=lambda value: value[-12:].hex() if isinstance(value, bytes) else None,
)
def test_a_members_bad_frame_ends_the_group_with_its_cause(sender, data, cause):
    def work(group, rank):
        if rank == sender:
            group._links[1 - rank].send(data)
            group._links[1 - rank].socket.shutdown(socket.SHUT_WR)
        group.receive(1 - rank)

    assert on_ranks(work, (0, 1), (2, 2))[1 - sender].startswith(f"rank {sender} was lost: {cause}")


def test_a_large_message_comes_whole():
    values = np.arange(5_000_000)  # Read in three pieces.
    for _, shared in on_ranks(lambda group, _: group.all_gather(values), (0, 1), (2, 2)):
        np.testing.assert_array_equal(shared, values)

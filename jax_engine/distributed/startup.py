"""Joins this process to its group, and starts JAX's distributed runtime."""

import atexit
import contextlib
import math
from collections.abc import Iterator

import jax

from jax_engine.console import logger
from jax_engine.distributed import rendezvous
from jax_engine.distributed.agreement import agree_on_options
from jax_engine.distributed.group import EXIT_SECONDS, Group
from jax_engine.distributed.replay import Member
from jax_engine.errors import EngineDeadError, InvalidInputError, JaxEngineError, first_line
from jax_engine.options import EngineOptions
from jax_engine.utils.peers import Peers, group_secret

# JAX's runtime starts once in a process, so the group lasts as long. Engines use it in turn.
_groups: list[Group] = []


@contextlib.contextmanager
def joined(options: EngineOptions) -> Iterator[Group | None]:
    """Yields None on a single host. If the block fails, every rank is told why."""
    peers = options.peers()
    if peers.num_processes == 1:
        yield None
        return
    if Member.open_member is not None:
        raise InvalidInputError("a group of hosts runs one engine at a time: close the other")
    if _groups and _groups[0].peers != peers:
        raise InvalidInputError(f"this process already has {_groups[0].peers}")
    if not _groups:
        logger.info("jax-engine: rank %d of %d waits for the others", peers[2], peers[1])
        links = rendezvous.meet(peers, options.join_timeout, group_secret())
        _groups.append(Group(peers, links, options.peer_timeout))
        atexit.register(_leave, _groups[0])
    group = _groups[0]
    try:
        agree_on_options(group, options)
        _start_jax(peers, options)
        group.ends_process = True
        count, replicas = jax.device_count(), options.data_parallel_size
        if (asked := replicas * options.tensor_parallel_size) != count:
            raise InvalidInputError(
                f"the {peers.num_processes} hosts have {count} devices, so tensor_parallel_size "
                f"{'times data_parallel_size ' * (replicas > 1)}must be {count}, not {asked}"
            )
        yield group
    except BaseException as error:
        cause = f"rank {peers.process_id} could not start: {first_line(error)}"
        if isinstance(error, JaxEngineError | KeyboardInterrupt):
            group.fail(str(error) if isinstance(error, EngineDeadError) else cause)
            raise
        raise group.explain(cause) from error


def _start_jax(peers: Peers, options: EngineOptions) -> None:
    if jax.distributed.is_initialized():
        return
    bind_address = None
    if peers.process_id == 0:  # JAX would listen on every interface.
        _, (host, port, *_) = rendezvous.resolve(peers.coordinator_address)
        bind_address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    # JAX's preemption service would take SIGTERM for itself.
    setting = "jax_enable_preemption_service"
    before = getattr(jax.config, setting)
    jax.config.update(setting, False)
    try:
        jax.distributed.initialize(
            *peers,
            cluster_detection_method="deactivate",  # Detection asks a cloud metadata server.
            coordinator_bind_address=bind_address,
            # Longer than peer_timeout, whose error names the cause.
            heartbeat_timeout_seconds=math.ceil(2 * options.peer_timeout) + EXIT_SECONDS,
        )
    except RuntimeError as error:
        raise InvalidInputError(
            "JAX's distributed runtime did not start (it must before anything else uses JAX): "
            + first_line(error)
        ) from error
    finally:
        jax.config.update(setting, before)


def _leave(group: Group) -> None:
    with contextlib.suppress(EngineDeadError):  # The group has logged it, and ends the process.
        if Member.open_member is not None:
            Member.open_member.close()
    group.leave()

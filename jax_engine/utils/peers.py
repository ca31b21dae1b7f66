"""Finds this process's rank in a group of hosts. It asks no metadata server."""

import os
import re
from typing import NamedTuple

from jax_engine.errors import InvalidInputError
from jax_engine.utils import checks

# Next to JAX's own 8482, which is taken if the program has already started JAX's runtime.
DEFAULT_PORT = 8483
SECRET_VARIABLE = "JAX_ENGINE_GROUP_SECRET"
_ADDRESS = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[\w.-]+)(?::([0-9]{1,5}))?")


class Peers(NamedTuple):
    """This process's rank, its group's size, and the coordinator's address."""

    coordinator_address: str | None
    num_processes: int
    process_id: int


def check_address(name: str, value: object) -> str:
    match = _ADDRESS.fullmatch(checks.text(name, value))
    if match is None or not 0 < int(port := match[2] or DEFAULT_PORT) < 2**16:
        checks.refuse(name, "HOST or HOST:PORT", value)
    return f"{match[1]}:{port}"


def group_secret() -> bytes:
    """Not an option, because options are printed, compared between hosts and shown by `ps`."""
    return os.fsencode(os.environ.get(SECRET_VARIABLE, ""))


def find_peers(address: str | None, size: int | None, rank: int | None) -> Peers:
    """What is not given comes from the variables that GKE sets in a slice's pods."""
    variable = "TPU_PROCESS_ADDRESSES"
    if not os.environ.get(variable):
        variable = "TPU_WORKER_HOSTNAMES"
    hosts = [each.strip() for each in os.environ.get(variable, "").split(",") if each.strip()]
    if len(hosts) > 1 and size != 1:
        size = size or len(hosts)
        # The ports in that list are libtpu's.
        address = address or check_address(variable, re.sub(r":[0-9]+$", "", hosts[0]))
        if rank is None and (worker := os.environ.get("TPU_WORKER_ID", "")).isdecimal():
            rank = int(worker)

    if size == 1 or (address, size, rank) == (None, None, None):
        size, rank = 1, rank or 0
    elif address is None or size is None or rank is None:
        given = dict(zip(Peers._fields, (address, size, rank), strict=True))
        missing = " and ".join(name for name, value in given.items() if value is None)
        raise InvalidInputError(f"to run on several hosts, also give {missing}")
    if rank >= size:
        checks.refuse("process_id", f"less than num_processes ({size})", rank)
    return Peers(address, size, rank)

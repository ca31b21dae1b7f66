"""Settings for real processes that form one mesh on loopback."""

import socket

HOST_VARIABLES = {"JAX_NUM_CPU_DEVICES": "2", "JAX_COMPILATION_CACHE_DIR": ""}
# Gloo would listen on the address of the machine's name.
ON_LOOPBACK = (
    "import functools; from jaxlib import _jax as x; x.make_gloo_tcp_collectives = "
    "functools.partial(x.make_gloo_tcp_collectives, hostname='127.0.0.1')"
)


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        return f"127.0.0.1:{unused.getsockname()[1]}"

"""Keeps CPU collectives on 127.0.0.1, for local.sh, which puts this directory on PYTHONPATH.

Gloo would listen on the address that the hostname resolves to, and JAX has no public option for it.
"""

from jax._src import distributed, xla_bridge
from jaxlib import _jax


def _create_cpu_client():
    client = distributed.global_state.client
    return xla_bridge.make_cpu_client(
        client and _jax.make_gloo_tcp_collectives(client, "127.0.0.1")
    )


xla_bridge.register_backend_factory("cpu", _create_cpu_client, priority=0, fail_quietly=False)

"""Chooses the network interface on which learners reach one another."""

import os

import psutil
import ray


def bind_gloo_to_node_address() -> None:
    """Points gloo at the interface of Ray's node address, unless the user has named one.

    gloo would listen on the address of the host's name, which Ubuntu resolves to 127.0.1.1.
    """
    address = ray.util.get_node_ip_address()
    for interface, addresses in psutil.net_if_addrs().items():
        if any(own.address == address for own in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)

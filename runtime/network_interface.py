"""Choose the network interface that gloo listens on in a run on several nodes.

By default gloo listens on the address that the host name resolves to. Debian and Ubuntu map the host name to
127.0.1.1, which no other node can reach.
"""

import ipaddress
import os
import socket
import sys

import psutil
import torch.distributed as dist

VARIABLE = "GLOO_SOCKET_IFNAME"


def choose_for_gloo(store: dist.Store, rank: int, world_size: int) -> None:
    """Set GLOO_SOCKET_IFNAME, unless the user has. Every gloo group reads it, vLLM's too. Collective."""
    if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) == world_size:
        return
    address = _local_address_towards(os.environ["MASTER_ADDR"])
    store.set(f"address/{rank}", address)  # also if the user has chosen here, since another node may wait for it
    if os.environ.get(VARIABLE):
        return
    if _is_loopback(address):
        # On the master node, MASTER_ADDR may itself resolve to loopback. The route to another node serves instead.
        addresses = (store.get(f"address/{other}").decode() for other in range(world_size))
        other_node = next((other for other in addresses if not _is_loopback(other)), None)
        if other_node is None:  # all nodes are on this machine
            return
        address = _local_address_towards(other_node)
    interface = _interface_with(address)
    if interface:
        os.environ[VARIABLE] = interface
    else:
        print(
            f"warning: rank {rank} reaches the other nodes from {address}, which is on no interface that gloo can "
            f"use. gloo will listen on the host name's address. If the ranks cannot connect, set {VARIABLE}.",
            file=sys.stderr,
        )


def _local_address_towards(host: str) -> str:
    """The source address of this machine's route to `host`. Connecting a UDP socket sends nothing."""
    failures = []
    for family, kind, _, _, destination in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(destination)
                return probe.getsockname()[0]
        except OSError as error:  # such as an IPv6 address on a machine that routes only IPv4
            failures.append(error)
    raise OSError(f"there is no route to {host}") from failures[0]


def _interface_with(address: str) -> str | None:
    """Some networks put a node's address on the loopback interface. Given that one, gloo would listen on 127.0.0.1."""
    for name, entries in psutil.net_if_addrs().items():
        addresses = [entry.address.partition("%")[0] for entry in entries]
        if address in addresses and "127.0.0.1" not in addresses:
            return name
    return None


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback

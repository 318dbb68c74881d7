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

INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"


def choose_for_gloo(store: dist.Store, rank: int, world_size: int) -> None:
    """Set GLOO_SOCKET_IFNAME to the network interface that leads to the other nodes. All ranks must call this.

    Each rank publishes its IP address in `store`. Nothing is set on a single node, or if the user has set the variable.
    If no interface fits, a warning is printed. Every gloo group reads the variable, vLLM's too.
    """
    if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) == world_size:
        return
    address = _local_address_towards(os.environ["MASTER_ADDR"])
    # Another node may wait for this address, so it is stored even if the user has chosen this node's interface.
    store.set(f"address/{rank}", address)
    if os.environ.get(INTERFACE_VARIABLE):
        return
    if _is_loopback(address):
        # On the master node, MASTER_ADDR may itself resolve to loopback. The route to another node serves instead.
        remote_address = _first_remote_address(store, world_size)
        if remote_address is None:  # All nodes are on this machine.
            return
        address = _local_address_towards(remote_address)
    interface = _interface_with(address)
    if interface:
        os.environ[INTERFACE_VARIABLE] = interface
    else:
        print(
            f"warning: rank {rank} reaches the other nodes from {address}, which is on no interface that gloo can "
            f"use. gloo will listen on the host name's address. If the ranks cannot connect, "
            f"set {INTERFACE_VARIABLE}.",
            file=sys.stderr,
        )


def _first_remote_address(store: dist.Store, world_size: int) -> str | None:
    """Return the IP address of the lowest rank whose address is not loopback, or None if all are loopback.

    Each rank publishes its address in `store`, and this blocks until an address that it needs is there.
    """
    for rank in range(world_size):
        address = store.get(f"address/{rank}").decode()
        if not _is_loopback(address):
            return address
    return None


def _local_address_towards(host: str) -> str:
    """Return the IP address from which this machine reaches `host`, or raise `OSError` if there is no route.

    This connects a UDP socket, which sends nothing.
    """
    failures = []
    for family, kind, _, _, destination in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(destination)
                return probe.getsockname()[0]
        except OSError as error:  # For example, the address is IPv6 and this machine routes only IPv4.
            failures.append(error)
    raise OSError(f"there is no route to {host}") from failures[0]


def _interface_with(address: str) -> str | None:
    """Return the name of the non-loopback network interface that has this IP address, or None if there is none.

    Some networks put a node's address on the loopback interface. Given that interface, gloo would listen on 127.0.0.1.
    """
    for name, entries in psutil.net_if_addrs().items():
        addresses = [entry.address.partition("%")[0] for entry in entries]
        if address in addresses and "127.0.0.1" not in addresses:
            return name
    return None


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback

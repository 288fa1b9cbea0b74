"""Connects the ranks of an emulated communicator. libhccl.so runs this in its host process, since
torch has no C++ headers for Gloo."""

import fcntl
import os
import socket
import struct
from datetime import timedelta

import torch
import torch.distributed as dist

LOOPBACK = "127.0.0.1"
SIOCGIFADDR = 0x8915

# The stores of this process's invitations, until their ranks have connected.
servers: dict[str, dist.TCPStore] = {}


def address_of(interface: str) -> str | None:
    with socket.socket() as probe:
        try:
            reply = fcntl.ioctl(probe, SIOCGIFADDR, struct.pack("256s", interface.encode()))
        except OSError:
            return None
    return socket.inet_ntoa(reply[20:24])


def own_address() -> str:
    """HCCL_SOCKET_IFNAME lists prefixes; after "=", whole names; after "^", those to avoid."""
    if address := os.environ.get("HCCL_IF_IP"):
        return address
    rule = os.environ.get("HCCL_SOCKET_IFNAME")
    if not rule:
        return LOOPBACK
    names = rule.lstrip("^=").split(",")
    exact = rule.lstrip("^").startswith("=")
    for _, interface in sorted(socket.if_nameindex(), key=lambda entry: entry[1] == "lo"):
        named = interface in names if exact else interface.startswith(tuple(names))
        if named != rule.startswith("^") and (address := address_of(interface)):
            return address
    raise ValueError(f"HCCL_SOCKET_IFNAME={rule} matches no interface with an IPv4 address")


def connect_timeout() -> timedelta:
    return timedelta(seconds=int(os.environ.get("HCCL_CONNECT_TIMEOUT", "120")))


def invite() -> str:
    address = own_address()
    # Left to itself, the store would listen on every interface.
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, 0), family=family)
    port = listener.getsockname()[1]
    invitation = f"{address} {port}"
    servers[invitation] = dist.TCPStore(
        address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    return invitation


def join(invitation: str, rank: int, size: int, card: int) -> tuple[int, object]:
    """Returns the address of a c10d::Backend, and an object that keeps it alive."""
    host, port = invitation.split()
    address = own_address()
    store = dist.TCPStore(host, int(port), timeout=connect_timeout())
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname=address, lazy_init=False)]
    options._timeout = connect_timeout()
    options._threads = 1
    gloo = dist.ProcessGroupGloo(store, rank, size, options)

    visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
    place = f"card {visible.split(',')[card].strip() if visible else card} of host {address}"
    holder = store.compare_set(place, "", str(rank)).decode()
    if holder != str(rank):
        store.set("clash", f"ranks {holder} and {rank} both use {place}")
    gloo.barrier().wait()
    clash = store.check(["clash"]) and store.get("clash").decode()
    gloo.barrier().wait()
    servers.pop(invitation, None)
    if clash:
        raise ValueError(f"{clash}; give each rank its own card, or each host its own HCCL_IF_IP")

    kind = dist.ProcessGroup.BackendType.GLOO
    group = dist.ProcessGroup(store, rank, size)
    group._register_backend(torch.device("cpu"), kind, gloo)
    return group._backend_id(kind), group

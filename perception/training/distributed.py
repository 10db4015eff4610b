"""Training in several processes on one machine."""

import os
import socket
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from lightning import Trainer
from torch.distributed import TCPStore


@contextmanager
def on_loopback(trainer: Trainer) -> Iterator[None]:
    """Keeps a training on one machine off the network. torch's own rendezvous store listens on every interface."""
    if not _launches_local_processes(trainer):
        yield
        return
    listener = socket.create_server(("127.0.0.1", 0))
    address, port = listener.getsockname()
    store = TCPStore(address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    variables = {
        "MASTER_ADDR": address,
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",  # Every rank joins that store, as under torchrun.
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    with _environment_with(variables):
        yield


def _launches_local_processes(trainer: Trainer) -> bool:
    """Whether Lightning itself will start several processes on this Linux machine, with no address from the user."""
    if trainer.world_size == 1 or trainer.num_nodes > 1:
        return False
    if "MASTER_ADDR" in os.environ or sys.platform != "linux":
        return False
    return not trainer.strategy.cluster_environment.creates_processes_externally  # type: ignore[attr-defined]


@contextmanager
def _environment_with(variables: Mapping[str, str]) -> Iterator[None]:
    """Sets environment variables inside the block. Afterwards, those that Lightning's launcher set are gone too."""
    original = os.environ.copy()
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(original)

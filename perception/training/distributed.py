"""Training in several processes."""

import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import numpy as np
from lightning import Trainer
from torch.distributed import TCPStore

from perception.errors import require


def own_frames(shard_starts: np.ndarray, frames: int, looks: int, rank: int, ranks: int) -> range:
    """This rank's stretch of the first `frames` frames: whole shards, where there are enough."""
    require(frames >= ranks * looks or ranks == 1, f"{frames} frames are too few for {ranks} devices. Render more.")
    ends = np.linspace(0, frames, ranks + 1)
    starts = np.append(shard_starts[shard_starts < frames], frames)
    nearest = starts[np.abs(starts - ends[:, None]).argmin(axis=1)]
    bounds = (nearest if np.diff(nearest).min() >= looks else ends).astype(int) // looks * looks
    return range(bounds[rank], frames if rank + 1 == ranks else bounds[rank + 1])


@contextmanager
def on_loopback(trainer: Trainer) -> Iterator[None]:
    """Keeps a training on one machine off the network. torch's own meeting point listens on every interface."""
    untouched = (
        trainer.world_size == 1 or trainer.num_nodes > 1 or "MASTER_ADDR" in os.environ or sys.platform != "linux"
    )
    if untouched or trainer.strategy.cluster_environment.creates_processes_externally:  # type: ignore[attr-defined]
        yield
        return
    listener = socket.create_server(("127.0.0.1", 0))
    address, port = listener.getsockname()
    store = TCPStore(address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    settings = {
        "MASTER_ADDR": address,
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",  # Every rank joins that store, as under torchrun.
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    with mock.patch.dict(os.environ, settings):
        yield

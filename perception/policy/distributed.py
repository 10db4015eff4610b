"""The processes that torchrun started, each with its own cells and device. Alone, a team of one."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import distributed


@dataclass(frozen=True)
class DistributedContext:
    rank: int = 0
    size: int = 1
    gpu: int = 0
    device: str = "cpu"

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def for_rsl_rl(self) -> dict[str, int] | None:
        return {"global_rank": self.rank, "local_rank": self.gpu, "world_size": self.size} if self.size > 1 else None

    def total(self, values: np.ndarray) -> np.ndarray:
        if self.size == 1:
            return values
        summed = torch.tensor(values, device=self.device)
        distributed.all_reduce(summed)
        return summed.cpu().numpy()


@contextmanager
def joined() -> Iterator[DistributedContext]:
    rank, size, gpu = (int(os.environ.get(*it)) for it in (("RANK", "0"), ("WORLD_SIZE", "1"), ("LOCAL_RANK", "0")))
    cuda = torch.cuda.is_available()
    team = DistributedContext(rank, size, gpu, f"cuda:{gpu}" if cuda else "cpu")
    if cuda:
        torch.cuda.set_device(gpu)
    if size > 1:
        if sys.platform == "linux" and os.environ.get("LOCAL_WORLD_SIZE") == str(size):  # One machine needs no network.
            for library in ("GLOO", "NCCL"):
                os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")
        distributed.init_process_group("nccl" if cuda else "gloo", rank=rank, world_size=size)
    try:
        yield team
    finally:
        if size > 1:
            distributed.destroy_process_group()

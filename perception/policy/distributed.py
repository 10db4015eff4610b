"""Data-parallel training in the processes that torchrun starts, each with its own environments and device."""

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
    """This process's place among all that train. The defaults are for a single process on the CPU."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    """The rank on this machine, which is also the index of this process's GPU."""
    device: str = "cpu"

    @property
    def is_main(self) -> bool:
        """Whether this is the one process that writes files and prints."""
        return self.rank == 0

    @property
    def is_distributed(self) -> bool:
        return self.world_size > 1

    @property
    def multi_gpu_cfg(self) -> dict[str, int] | None:
        """The argument of that name for rsl_rl's algorithms."""
        if not self.is_distributed:
            return None
        return {"global_rank": self.rank, "local_rank": self.local_rank, "world_size": self.world_size}

    def all_reduce_sum(self, values: np.ndarray) -> np.ndarray:
        """Returns the elementwise sum of every process's `values`."""
        if not self.is_distributed:
            return values
        total = torch.tensor(values, device=self.device)
        distributed.all_reduce(total)
        return total.cpu().numpy()

    def barrier(self) -> None:
        """Waits until every process has called this."""
        self.all_reduce_sum(np.zeros(1))


@contextmanager
def distributed_context() -> Iterator[DistributedContext]:
    """Joins the process group that torchrun's environment variables describe, if any, for the length of the block."""
    local_rank = int(os.environ.get("LOCAL_RANK", "0"))
    has_cuda = torch.cuda.is_available()
    context = DistributedContext(
        rank=int(os.environ.get("RANK", "0")),
        world_size=int(os.environ.get("WORLD_SIZE", "1")),
        local_rank=local_rank,
        device=f"cuda:{local_rank}" if has_cuda else "cpu",
    )
    if has_cuda:
        torch.cuda.set_device(local_rank)
    if not context.is_distributed:
        yield context
        return

    _use_loopback_on_one_machine(context.world_size)
    distributed.init_process_group("nccl" if has_cuda else "gloo", rank=context.rank, world_size=context.world_size)
    try:
        yield context
    finally:
        distributed.destroy_process_group()


def _use_loopback_on_one_machine(world_size: int) -> None:
    """Processes that share a machine have no need to listen on its network."""
    on_one_machine = os.environ.get("LOCAL_WORLD_SIZE") == str(world_size)
    if on_one_machine and sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")

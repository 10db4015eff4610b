"""What this machine offers."""

import ctypes
import os
import platform
import subprocess
from pathlib import Path

# Parameters of glibc's mallopt, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_QUERY_TIMEOUT_SECONDS = 60


def cores() -> int:
    """Cores that this process may use, which in a container can be fewer than the host has."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(1, min(count, round(int(quota) / int(period))))
    except (OSError, ValueError):
        return count


def query_cards(*fields: str) -> list[list[str]]:
    """Those fields of each NVIDIA card, as nvidia-smi names them. Without that program there is no card."""
    command = ["nvidia-smi", f"--query-gpu={','.join(fields)}", "--format=csv,noheader"]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=_QUERY_TIMEOUT_SECONDS, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    rows = [line.split(", ") for line in result.stdout.splitlines()]
    return [row for row in rows if len(row) == len(fields)]


def keep_freed_memory() -> None:
    """Stops glibc from returning large blocks to the system, since each training step would fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)


def cpu_has_bfloat16() -> bool:
    """Whether bfloat16 is native. Emulated, it is slower than float32."""
    try:
        flags = Path("/proc/cpuinfo").read_text().split()
    except OSError:
        return False
    return "avx512_bf16" in flags or "amx_bf16" in flags

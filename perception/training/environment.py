"""Settings of the whole process that training needs: threads, memory and a quiet Lightning."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import cv2
import torch

from perception.machine import cores, keep_freed_memory

_IGNORED_WARNINGS = (
    "num_workers",
    "sys.argv",
    "LeafSpec",
    "in eval mode at the start of training",  # A frozen backbone.
    "resuming from a checkpoint that ended",
    "JsonargparseDeprecationWarning",
)


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Hides Lightning's notices, and those of its warnings that a user can do nothing about."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    with warnings.catch_warnings():
        for phrase in _IGNORED_WARNINGS:
            warnings.filterwarnings("ignore", f"(?s).*{phrase}")
        warnings.filterwarnings("ignore", category=DeprecationWarning)  # Lightning's own use of jsonargparse.
        yield


@contextmanager
def training_environment() -> Iterator[None]:
    """Gives torch the cores that this process may use, and holds OpenCV to one thread inside the block."""
    torch.set_num_threads(min(torch.get_num_threads(), cores()))
    keep_freed_memory()
    opencv_threads = cv2.getNumThreads()
    cv2.setNumThreads(1)  # The images are small, and its threads would compete with torch's.
    try:
        with quiet_lightning():
            yield
    finally:
        cv2.setNumThreads(opencv_threads)

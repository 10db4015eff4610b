"""Indexes by a batch's boolean masks. To count a mask's true values, a GPU would have to wait for the host."""

from collections.abc import Mapping

from torch import Tensor

_MASKS = ("on_part", "rendered")


def mask_indices(host_batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """What to add to a batch before it goes to the device."""
    return {f"{name}_indices": true_indices(host_batch, name) for name in _MASKS if name in host_batch}


def first_images(batch: Mapping[str, Tensor], count: int) -> dict[str, Tensor]:
    """The targets of a batch's first `count` images."""
    return {name: values[:count] for name, values in batch.items() if values.ndim and not name.endswith("_indices")}


def true_indices(batch: Mapping[str, Tensor], name: str) -> Tensor:
    """(N,) where that mask is true, once it is flattened."""
    prepared = batch.get(f"{name}_indices")
    return batch[name].flatten().nonzero()[:, 0] if prepared is None else prepared

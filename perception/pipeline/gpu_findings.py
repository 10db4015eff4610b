"""For `doctor`: which libraries leave this machine's NVIDIA card unused, and why."""

from typing import NamedTuple

from perception.machine import query_cards

_MIN_DRIVER_BY_CUDA_MAJOR = {12: 525, 13: 580}


class GpuSupport(NamedTuple):
    """What the installed libraries can use."""

    torch_cuda_version: str | None
    """That of torch's build, or None for a CPU build."""
    torch_sees_gpu: bool
    warp_sees_gpu: bool
    onnx_has_cuda: bool


def installed_gpu_support() -> GpuSupport:
    import onnxruntime
    import torch

    from perception.render.warp_renderer import cuda_devices

    has_provider = "CUDAExecutionProvider" in onnxruntime.get_available_providers()
    return GpuSupport(torch.version.cuda, torch.cuda.is_available(), cuda_devices() > 0, has_provider)


def describe_cards(support: GpuSupport) -> tuple[str | None, list[str]]:
    """Returns the cards' names, or None if there is none, and one sentence for each library that leaves them unused."""
    cards = query_cards("name", "driver_version")
    if not cards:
        return None, []
    driver = cards[0][1]
    names = f"{', '.join(name for name, _ in cards)}, with driver {driver}"

    unused = []
    if not support.torch_sees_gpu:
        unused.append(f"Training does not use it: {_why_torch_cannot(support.torch_cuda_version, driver)}")
    if not support.warp_sees_gpu:
        unused.append("Rendering and physics do not use it: Warp sees no device. Check CUDA_VISIBLE_DEVICES.")
    if not support.onnx_has_cuda:
        unused.append(
            "`predict` and the runtime do not use it: onnxruntime is the CPU build. "
            "Run `pip uninstall onnxruntime`, and `pip install onnxruntime-gpu`."
        )
    return names, unused


def _why_torch_cannot(cuda_version: str | None, driver: str) -> str:
    if cuda_version is None:
        return "torch is a CPU build. Install one for CUDA."
    min_driver = _MIN_DRIVER_BY_CUDA_MAJOR.get(int(cuda_version.partition(".")[0]), 0)
    driver_major = driver.partition(".")[0]
    if driver_major.isdigit() and int(driver_major) < min_driver:
        return (
            f"this torch is for CUDA {cuda_version}, which needs driver {min_driver} or newer. "
            "Update the driver, or install torch for an older CUDA."
        )
    return "torch sees no device. Check CUDA_VISIBLE_DEVICES, and that a container was started with --gpus."

"""Tries each part of the pipeline on this machine."""

import platform
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from perception.errors import require
from perception.machine import cores, cpu_has_bfloat16
from perception.pipeline.gpu_findings import describe_cards, installed_gpu_support
from perception.render.replicator.discovery import NOT_FOUND, find_isaac

_NEEDED_GIGABYTES = 6


@dataclass(frozen=True)
class Finding:
    state: str
    """"ok", "FAIL", or "no" for something optional."""
    name: str
    detail: str


def _system() -> str:
    tested = (platform.system(), platform.machine()) == ("Linux", "x86_64")
    note = "" if tested else "; only Linux on x86-64 has been tested"
    return f"{platform.system()} {platform.machine()}, Python {platform.python_version()}, {cores()} core(s){note}"


def _disk() -> str:
    free = shutil.disk_usage(Path.cwd()).free / 1e9
    require(free > _NEEDED_GIGABYTES, f"{free:.1f} GB free here; 250,000 frames need about {_NEEDED_GIGABYTES} GB")
    return f"{free:.0f} GB free here"


def _rendering() -> str:
    from perception.render.config import RenderConfig
    from perception.render.frame_generator import FrameGenerator, load_assets
    from perception.render.warp_renderer import cuda_devices

    config = RenderConfig()
    frames = list(FrameGenerator(config, load_assets(config)).frames(range(4)))
    instances = [instance for frame in frames for instance in frame.instances]
    require(any(instance.visible.any() for instance in instances), "the part is not in its frames")
    where = "the CPU"
    if cuda_devices():
        where = f"{cuda_devices()} CUDA device(s), which this release has never been tested on"
    return f"MuJoCo Warp {version('mujoco-warp')} drew labelled frames on {where}"


def _physics() -> str:

    from perception.robot.config import WorkcellConfig
    from perception.robot.envs.layout import lay_out_workcell
    from perception.robot.envs.preflight import check_expert
    from perception.robot.tasks.reach import Reach
    from perception.scene.assets import built_in_mesh

    check_expert(lay_out_workcell(WorkcellConfig(), Reach(), built_in_mesh()), Reach())
    return f"MuJoCo {version('mujoco')} stepped the built-in arm"


def _training() -> str:
    import torch

    where = "the CPU, in bfloat16" if cpu_has_bfloat16() else "the CPU, in float32"
    if torch.cuda.is_available():
        where = f"{torch.cuda.get_device_name()}; this release has never been tested on CUDA"
    return f"torch {torch.__version__}, Lightning {version('lightning')} and rsl_rl {version('rsl-rl-lib')} on {where}"


def _weights() -> str:
    from perception.encoder.pose import NetworkConfig
    from perception.encoder.weights import create_timm_model

    create_timm_model(NetworkConfig.backbone, True)
    return f"{NetworkConfig.backbone} is downloaded"


def _onnx() -> str:
    import onnxruntime

    from perception.formats.models import best_providers

    require("CPUExecutionProvider" in onnxruntime.get_available_providers(), "onnxruntime has no CPU provider")
    provider = best_providers(onnxruntime.get_available_providers())[0]
    return f"onnxruntime {onnxruntime.__version__} with its {provider}"


def _gpu() -> list[Finding]:
    try:
        names, unused = describe_cards(installed_gpu_support())
    except ImportError:  # Another check has named what is missing.
        return []
    if names is None:
        return [Finding("no", "GPU", "nvidia-smi lists no card, and none is needed")]
    return [Finding("ok", "GPU", names), *(Finding("no", "GPU", reason) for reason in unused)]


def _dinov2() -> Finding:
    if find_spec("transformers") is None:
        return Finding("no", "DINOv2", "for gap: pip install transformers")
    return Finding("ok", "DINOv2", "for gap")


def _replicator() -> Finding:
    isaac = find_isaac()
    if isaac is None:
        return Finding("no", "Replicator", NOT_FOUND)
    if not isaac.gpus:
        return Finding("no", "Replicator", "Isaac Sim is here, but no RTX card is")
    return Finding("ok", "Replicator", f"{isaac.python} and {len(isaac.gpus)} RTX card(s); try `check-replicator`")


def attempt(name: str, check: Callable[[], str]) -> Finding:
    """Runs a check, which returns what it found or raises."""
    try:
        return Finding("ok", name, check())
    except Exception as error:  # Whatever is broken, the other checks are still worth having.
        return Finding("FAIL", name, " ".join(str(error).split()) or type(error).__name__)


def check_machine() -> list[Finding]:
    checks = {
        "System": _system,
        "Disk": _disk,
        "Rendering": _rendering,
        "Physics": _physics,
        "Training": _training,
        "Weights": _weights,
        "ONNX": _onnx,
    }
    findings = [attempt(name, check) for name, check in checks.items()]
    return [*findings, *_gpu(), _dinov2(), _replicator()]

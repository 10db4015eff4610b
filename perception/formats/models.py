"""The metadata with which an ONNX file describes itself."""

import base64
import io
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, cast, overload

import cv2
import numpy as np

from perception.errors import UserError, require
from perception.formats.files import check_version, require_file, sha256
from perception.formats.migrations import upgrade_model_metadata
from perception.formats.model_metadata import EncoderMetadata, ModelMetadata, PolicyMetadata
from perception.geometry.part import Mesh, Part
from perception.machine import cores

FORMAT_VERSION = 1
_LOOK = ("colours", "texture", "uv")
_TEXTURE_SIDE = 1024
_PROVIDERS = {"tensorrt": "TensorrtExecutionProvider", "cuda": "CUDAExecutionProvider", "cpu": "CPUExecutionProvider"}


class DamagedModel(UserError):
    pass


def encode_metadata(metadata: ModelMetadata) -> dict[str, str]:
    """Every value is JSON, so that any language can read it."""
    return {key: json.dumps(value) for key, value in metadata.items()}


def encode_mesh(mesh: Mesh) -> str:
    """Base64 of an .npz file. A large texture is reduced."""
    look = {name: getattr(mesh, name) for name in _LOOK if getattr(mesh, name) is not None}
    if mesh.texture is not None and max(mesh.texture.shape) > _TEXTURE_SIDE:
        look["texture"] = cv2.resize(mesh.texture, (_TEXTURE_SIDE, _TEXTURE_SIDE), interpolation=cv2.INTER_AREA)
    archive = io.BytesIO()
    np.savez_compressed(archive, **mesh.part.arrays(), **look)
    return base64.b64encode(archive.getvalue()).decode()


def decode_mesh(text: str) -> Mesh:
    with np.load(io.BytesIO(base64.b64decode(text)), allow_pickle=False) as archive:
        values = {name: array if array.ndim else array.item() for name, array in archive.items()}
    look = {name: values.pop(name, None) for name in _LOOK}
    return Mesh(Part(**values), **look)


def best_providers(available: Sequence[str]) -> list[str]:
    """onnxruntime's, the fastest first. SIM2REAL_PROVIDER names the fastest that may be used."""
    wanted = os.environ.get("SIM2REAL_PROVIDER", "").strip().lower()
    present = [name for name, provider in _PROVIDERS.items() if provider in available]
    require(
        wanted in ("", *present), f"SIM2REAL_PROVIDER is {wanted}, and this onnxruntime has only {', '.join(present)}."
    )
    return [_PROVIDERS[name] for name in present[present.index(wanted) if wanted else 0 :]]


@overload
def open_model(path: Path, kind: Literal["encoder"], accelerated: bool = False) -> tuple[Any, EncoderMetadata]: ...


@overload
def open_model(path: Path, kind: Literal["policy"], accelerated: bool = False) -> tuple[Any, PolicyMetadata]: ...


@overload
def open_model(path: Path, kind: None = None, accelerated: bool = False) -> tuple[Any, ModelMetadata]: ...


def open_model(path: Path, kind: str | None = None, accelerated: bool = False) -> tuple[Any, ModelMetadata]:
    """An onnxruntime session and the file's metadata. `kind` is "encoder" or "policy", or None for either."""
    import onnxruntime

    require_file(path)
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = min(cores(), 8)
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Spinning starves PnP between runs.
    providers = best_providers(onnxruntime.get_available_providers()) if accelerated else [_PROVIDERS["cpu"]]
    try:
        session = onnxruntime.InferenceSession(path, options, providers=providers)
        metadata = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
    except Exception as error:  # onnxruntime's errors share no base class.
        raise DamagedModel(f"{path} is damaged, or not an ONNX file. Make one with `sim2real export`.") from error
    require("kind" in metadata, f"{path} was not made by this package. Make one with `sim2real export`.")
    check_version(path, metadata.get("format_version"), FORMAT_VERSION)
    require(kind in (None, metadata["kind"]), f"{path} holds the {metadata['kind']}. Give the {kind}'s ONNX file.")
    return session, cast(ModelMetadata, upgrade_model_metadata(metadata))


def own_encoder(policy: Path, metadata: PolicyMetadata) -> Path:
    """Beside the policy, or where it was trained."""
    own = Path(metadata["encoder"])
    present = [it for it in (policy.with_name(own.name), policy.with_name("encoder.onnx"), own) if it.is_file()]
    require(present, f"The policy's encoder, {own}, is missing. Give it with --encoder.")
    return next((it for it in present if sha256(it) == metadata["encoder_sha256"]), present[0])

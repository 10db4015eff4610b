"""Opens the ONNX files that `export` writes, and encodes the metadata with which they describe themselves."""

import base64
import hashlib
import io
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Generic, Literal, NamedTuple, TypeVar, cast, overload

import cv2
import numpy as np

from perception.errors import UserError, require
from perception.formats.files import check_version, one_line, require_file, sha256
from perception.formats.migrations import upgrade_model_metadata
from perception.formats.model_metadata import EncoderMetadata, ModelMetadata, PolicyMetadata, VisuomotorMetadata
from perception.geometry.part import Mesh, Part
from perception.machine import cores

if TYPE_CHECKING:
    from onnx import ModelProto
    from onnxruntime import InferenceSession

FORMAT_VERSION = 1

_APPEARANCE_FIELDS = ("colours", "texture", "uv")
_MAX_TEXTURE_SIDE = 1024  # Pixels.
_MAX_THREADS = 8
_CHECKSUM_KEY = "file_sha256"
_CHECKSUM_ENTRY = re.compile(rb'(file_sha256\x12\x42")(.{64})', re.DOTALL)  # As protobuf stores the key and its value.
_BLANK_CHECKSUM = b"0" * 64
_ZIP_MAGIC = b"PK\x03\x04"
_LFS_POINTER = b"version https://git-lfs"
_PROVIDERS = {  # By the name that SIM2REAL_PROVIDER takes. Each falls back on those after it.
    "tensorrt": "TensorrtExecutionProvider",
    "cuda": "CUDAExecutionProvider",
    "cpu": "CPUExecutionProvider",
}
_TENSORRT_SETTINGS = ("ORT_TENSORRT_ENGINE_CACHE_ENABLE", "ORT_TENSORRT_PROFILE_MIN_SHAPES")

MetadataT = TypeVar("MetadataT", bound=ModelMetadata, covariant=True)


class OpenModel(NamedTuple, Generic[MetadataT]):
    """An ONNX file that is ready to run, with its metadata."""

    session: "InferenceSession"
    metadata: MetadataT


class DamagedModel(UserError):
    """onnxruntime cannot load the file."""


def encode_metadata(metadata: ModelMetadata) -> dict[str, str]:
    """Encodes every value as JSON, so that any language can read it."""
    return {key: json.dumps(value) for key, value in metadata.items()}


def serialize_model(model: "ModelProto", metadata: ModelMetadata) -> bytes:
    """An ONNX file's content, with the metadata and a checksum. That is of the content with zeros in its own place."""
    import onnx

    blank = json.dumps(_BLANK_CHECKSUM.decode())
    onnx.helper.set_model_props(model, encode_metadata(metadata) | {_CHECKSUM_KEY: blank})
    content = model.SerializeToString()
    return _with_checksum(content, hashlib.sha256(content).hexdigest().encode())


def _with_checksum(content: bytes, digits: bytes) -> bytes:
    return _CHECKSUM_ENTRY.sub(lambda entry: entry[1] + digits, content, count=1)


def _check_intact(path: Path, content: bytes) -> None:
    """Files of the first release have no checksum."""
    if content.startswith(_ZIP_MAGIC):
        raise UserError(f"{path} is a checkpoint, and this needs an ONNX file. Make one with `sim2real export {path}`.")
    if content.startswith(_LFS_POINTER):
        raise DamagedModel(f"{path} is only a Git LFS pointer. Run `git lfs pull` in its folder.")
    entry = _CHECKSUM_ENTRY.search(content)
    if entry and hashlib.sha256(_with_checksum(content, _BLANK_CHECKSUM)).hexdigest().encode() != entry[2]:
        raise DamagedModel(
            f"{path} is damaged: it has changed since it was exported. Copy or export it again. If you changed it "
            f"yourself, remove {_CHECKSUM_KEY} from its metadata."
        )


@contextmanager
def decoding(source: object) -> Iterator[None]:
    """Reports any error in the block as damage to the model, since a damaged mesh or MJCF raises many types."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise DamagedModel(f"{source} is damaged ({one_line(error)}). Copy or export it again.") from error


def encode_mesh(mesh: Mesh) -> str:
    """Encodes a mesh as the Base64 text of an .npz file. A large texture is scaled down."""
    appearance = {name: getattr(mesh, name) for name in _APPEARANCE_FIELDS if getattr(mesh, name) is not None}
    if mesh.texture is not None and max(mesh.texture.shape) > _MAX_TEXTURE_SIDE:
        size = (_MAX_TEXTURE_SIDE, _MAX_TEXTURE_SIDE)
        appearance["texture"] = cv2.resize(mesh.texture, size, interpolation=cv2.INTER_AREA)
    archive = io.BytesIO()
    np.savez_compressed(archive, **mesh.part.arrays(), **appearance)
    return base64.b64encode(archive.getvalue()).decode()


def decode_mesh(text: str) -> Mesh:
    """The inverse of `encode_mesh`."""
    with np.load(io.BytesIO(base64.b64decode(text)), allow_pickle=False) as archive:
        fields = {name: array if array.ndim else array.item() for name, array in archive.items()}
    appearance = {name: fields.pop(name, None) for name in _APPEARANCE_FIELDS}
    return Mesh(Part(**fields), **appearance)


def best_providers(available: Sequence[str]) -> list[str]:
    """Chooses among onnxruntime's `available` execution providers, the fastest first.

    The environment variable SIM2REAL_PROVIDER names the first one to use. Without it, TensorRT is used only with an
    engine cache and shape profiles, since it would otherwise stop for minutes at each new shape.
    """
    names = [name for name, provider in _PROVIDERS.items() if provider in available]
    fastest_allowed = os.environ.get("SIM2REAL_PROVIDER", "").strip().lower()
    if fastest_allowed:
        require(
            fastest_allowed in names,
            f"SIM2REAL_PROVIDER is {fastest_allowed}, and this onnxruntime has only {', '.join(names)}.",
        )
        names = names[names.index(fastest_allowed) :]
    elif any(os.environ.get(setting, "0") in ("", "0") for setting in _TENSORRT_SETTINGS):
        names = [name for name in names if name != "tensorrt"]
    return [_PROVIDERS[name] for name in names]


@overload
def open_model(path: Path, kind: Literal["encoder"], accelerated: bool = False) -> OpenModel[EncoderMetadata]: ...


@overload
def open_model(
    path: Path, kind: Literal["visuomotor_encoder"], accelerated: bool = False
) -> OpenModel[VisuomotorMetadata]: ...


@overload
def open_model(path: Path, kind: Literal["policy"], accelerated: bool = False) -> OpenModel[PolicyMetadata]: ...


@overload
def open_model(path: Path, kind: None = None, accelerated: bool = False) -> OpenModel[ModelMetadata]: ...


def open_model(path: Path, kind: str | None = None, accelerated: bool = False) -> OpenModel[ModelMetadata]:
    """Starts an onnxruntime session for an exported model, and reads its metadata.

    Args:
        path: The ONNX file.
        kind: What the file must hold: "encoder" (for poses), "visuomotor_encoder" or "policy". None allows any.
        accelerated: Whether to run on a GPU, if onnxruntime has a provider for one.
    """
    import onnxruntime

    require_file(path)
    _check_intact(path, path.read_bytes())
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = min(cores(), _MAX_THREADS)
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Spinning starves PnP between runs.
    providers = best_providers(onnxruntime.get_available_providers()) if accelerated else [_PROVIDERS["cpu"]]
    if _PROVIDERS["cuda"] in providers:
        onnxruntime.preload_dlls()  # pip's CUDA and cuDNN are not on the loader's path.
    try:
        session = onnxruntime.InferenceSession(path, options, providers=providers)
        metadata = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
    except Exception as error:  # onnxruntime's errors share no base class.
        raise DamagedModel(f"{path} is damaged, or not an ONNX file. Make one with `sim2real export`.") from error

    metadata.pop(_CHECKSUM_KEY, None)
    require("kind" in metadata, f"{path} was not made by this package. Make one with `sim2real export`.")
    check_version(path, metadata.get("format_version"), FORMAT_VERSION)
    if kind is not None and kind != metadata["kind"]:
        raise UserError(_wrong_kind_message(path, metadata["kind"], kind))
    return OpenModel(session, cast(ModelMetadata, upgrade_model_metadata(metadata)))


def _wrong_kind_message(path: Path, found: str, wanted: str) -> str:
    if (found, wanted) == ("visuomotor_encoder", "encoder"):
        return (
            f"{path} holds a visuomotor encoder, and this needs the 6D poses of a pose encoder. "
            "Give one that was trained with --observation pose."
        )
    if (found, wanted) == ("encoder", "visuomotor_encoder"):
        return (
            f"{path} holds a pose encoder, and this needs a visuomotor encoder. "
            "Give one that was trained with --observation pixels, or on a plain folder of images."
        )
    if found == "features":
        return f"{path} holds only an encoder's features, for other trainers. Export again without --features."
    return f"{path} holds the {found.replace('_', ' ')}. Give the {wanted.replace('_', ' ')}'s ONNX file."


def model_kind(path: Path) -> str:
    """What an exported file holds: "encoder" (for poses), "visuomotor_encoder", "features" or "policy"."""
    return open_model(path).metadata["kind"]


def find_policy_encoder(policy: Path, metadata: PolicyMetadata) -> Path:
    """Finds the encoder that a policy was trained with: beside the policy's file, or where it was during training.

    Of several files, the one with the right checksum is preferred.
    """
    trained_with = Path(metadata["encoder"])
    places = (policy.with_name(trained_with.name), policy.with_name("encoder.onnx"), trained_with)
    candidates = [path for path in places if path.is_file()]
    require(candidates, f"The policy's encoder, {trained_with}, is missing. Give it with --encoder.")
    for path in candidates:
        if sha256(path) == metadata["encoder_sha256"]:
            return path
    return candidates[0]

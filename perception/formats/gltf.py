"""Applies glTF's rules for a surface's base colour, which trimesh leaves to its caller.

The colour is the product of the material's factor, its texture and the vertex colours. Only the texture is in sRGB.
"""

import importlib.util
import json
import struct
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from perception.errors import UserError, require
from perception.formats.files import expecting, numbers

if TYPE_CHECKING:
    from trimesh import Trimesh

_GLB_HEADER = struct.Struct("<4sIII4s")  # The magic, the version, the file's length, and the JSON's length and type.
_DRACO = "KHR_draco_mesh_compression"
_TRANSFORM = "KHR_texture_transform"
_SPECULAR_GLOSSINESS = "KHR_materials_pbrSpecularGlossiness"
_KNOWN_EXTENSIONS = (_DRACO, _TRANSFORM, "KHR_materials_", "KHR_lights_", "EXT_texture_webp")
_CLAMP_TO_EDGE = 33071


class Gltf:
    """A .gltf or .glb file, rewritten so that each of trimesh's surfaces can be traced to its material."""

    def __init__(self, path: Path, content: bytes) -> None:
        self._path = path
        self._binary_chunks: bytes | None = None
        if content.startswith(b"glTF"):
            has_header = len(content) >= _GLB_HEADER.size
            _, _, length, json_length, _ = _GLB_HEADER.unpack_from(content.ljust(_GLB_HEADER.size))
            require(has_header and len(content) >= length, f"{path} is cut short. Copy or export it again.")
            json_end = _GLB_HEADER.size + json_length
            self._binary_chunks = content[json_end:length]
            content = content[_GLB_HEADER.size : json_end]
        try:
            self._document: dict[str, Any] = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path} is cut short, or could not be read as glTF ({error}). Export it again.") from error
        with expecting(path, "a glTF 2 document"):
            self._check_extensions()
            self._name_materials()

    @property
    def file_type(self) -> str:
        return "gltf" if self._binary_chunks is None else "glb"

    def content(self) -> bytes:
        text = json.dumps(self._document).encode()
        if self._binary_chunks is None:
            return text
        text += b" " * (-len(text) % 4)
        length = _GLB_HEADER.size + len(text) + len(self._binary_chunks)
        return _GLB_HEADER.pack(b"glTF", 2, length, len(text), b"JSON") + text + self._binary_chunks

    def _check_extensions(self) -> None:
        for name in self._document.get("extensionsRequired", []):
            require(name.startswith(_KNOWN_EXTENSIONS), f"{self._path} needs {name}. Export it without compression.")
            require(
                name != _DRACO or importlib.util.find_spec("DracoPy"),
                f"{self._path} is compressed with Draco, which needs an extra. Install it with `pip install DracoPy`.",
            )

    def _name_materials(self) -> None:
        """A material's name becomes its index. trimesh reads only the first texture coordinates, so those are set."""
        materials = self._document.setdefault("materials", [])
        for mesh in self._document.get("meshes", []):
            for primitive in mesh["primitives"]:
                if "material" not in primitive and "COLOR_0" in primitive["attributes"]:
                    primitive["material"] = len(materials)
                    materials.append({})
                if "material" not in primitive:
                    continue
                reference = _base_colour(materials[primitive["material"]])[1]
                index = _transform_of(reference).get("texCoord", reference.get("texCoord", 0))
                for owner in (primitive, primitive.get("extensions", {}).get(_DRACO)):
                    if index and owner:
                        owner["attributes"]["TEXCOORD_0"] = owner["attributes"].pop(f"TEXCOORD_{index}")
        for index, material in enumerate(materials):
            material["name"] = str(index)
            if older := material.get("extensions", {}).pop(_SPECULAR_GLOSSINESS, None):
                keys = {"diffuseFactor": "baseColorFactor", "diffuseTexture": "baseColorTexture"}
                material["pbrMetallicRoughness"] = {keys[key]: older[key] for key in keys if key in older}

    def paint(self, surface: "Trimesh") -> None:
        """Gives a surface sRGB vertex colours, or one sRGB texture."""
        import trimesh
        from PIL import Image

        visual = surface.visual
        if visual.kind != "texture":
            return
        factor, reference = _base_colour(self._document["materials"][int(visual.material.name)])
        vertex_colours = np.ones((len(surface.vertices), 3))
        if (stored := visual.vertex_attributes.get("color")) is not None:
            vertex_colours = stored[:, :3] / (np.iinfo(stored.dtype).max if stored.dtype.kind == "u" else 1)
        if not reference or visual.uv is None:
            surface.visual = trimesh.visual.ColorVisuals(surface, vertex_colors=_to_srgb(factor * vertex_colours))
            return

        # A texture has no room for a colour at each vertex, so their mean tints it.
        levels = _to_srgb(_to_linear(np.arange(256))[:, None] * factor * vertex_colours.mean(axis=0))
        texture = levels[self._pixels(visual.material.baseColorTexture, reference), np.arange(3)]
        if max(texture.shape[:2]) <= 2:  # It would pass for trimesh's placeholder.
            texture = texture.repeat(4, axis=0).repeat(4, axis=1)
        surface.visual = trimesh.visual.TextureVisuals(self._uv(visual.uv, reference), image=Image.fromarray(texture))

    def _pixels(self, image: Any, reference: dict[str, Any]) -> np.ndarray:
        source = self._document["textures"][reference["index"]].get("source")
        described = {} if source is None else self._document["images"][source]
        name = described.get("name") or f"number {reference['index']}"
        message = f"{self._path}: its texture {name} is damaged, or is not PNG, JPEG or WebP. Export it again."
        require(image is not None, message)
        try:
            return np.array(image.convert("RGB"))
        except OSError as error:
            raise UserError(message) from error

    def _uv(self, trimesh_uv: np.ndarray, reference: dict[str, Any]) -> np.ndarray:
        """trimesh's v points up, and glTF's down."""
        transform = _transform_of(reference)
        u, v = ((trimesh_uv * (1, -1) + (0, 1)) * numbers(transform.get("scale", [1, 1]), 2)).T
        angle = float(transform.get("rotation", 0))
        uv = np.column_stack([u * np.cos(angle) + v * np.sin(angle), v * np.cos(angle) - u * np.sin(angle)])
        uv += numbers(transform.get("offset", [0, 0]), 2)
        sampler_index = self._document["textures"][reference["index"]].get("sampler")
        sampler = {} if sampler_index is None else self._document["samplers"][sampler_index]
        is_clamped = np.array([sampler.get("wrapS"), sampler.get("wrapT")]) == _CLAMP_TO_EDGE
        return np.where(is_clamped, uv.clip(0, 1), uv) * (1, -1) + (0, 1)


def _base_colour(material: dict[str, Any]) -> tuple[np.ndarray, dict[str, Any]]:
    """The linear factor (3,), and the reference to the texture, which is empty without one."""
    values = material.get("pbrMetallicRoughness", {})
    return numbers(values.get("baseColorFactor", [1] * 4), -1)[:3], values.get("baseColorTexture", {})


def _transform_of(reference: dict[str, Any]) -> dict[str, Any]:
    return reference.get("extensions", {}).get(_TRANSFORM, {})


def _to_linear(levels: np.ndarray) -> np.ndarray:
    values = levels / 255
    return np.where(values <= 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)


def _to_srgb(linear: np.ndarray) -> np.ndarray:
    linear = linear.clip(0, 1)
    values = np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
    return np.rint(255 * values).astype(np.uint8)

"""The rules of each mesh format that a plain loader gets wrong, and files that are cut short."""

import base64
import json

import numpy as np
import pytest
import trimesh

from perception.errors import UserError
from perception.formats.images import encode_image
from perception.formats.meshes import read_mesh

ORANGE = [255, 128, 32]
LINEAR_ORANGE = [1.0, 0.2159, 0.0144]
BOX = trimesh.creation.box([60, 40, 20])


def prism(outline):
    """The vertices and polygons of an outline (N, 2) that is 5 high."""
    count = len(outline)
    vertices = [[x, y, z] for z in (0, 5) for x, y in outline]
    sides = [[corner, (corner + 1) % count, (corner + 1) % count + count, corner + count] for corner in range(count)]
    return vertices, [list(range(count))[::-1], list(range(count, 2 * count)), *sides]


def lines(rows, start=""):
    return "".join(start + " ".join(map(str, row)) + "\n" for row in rows)


def polygon_file(suffix, vertices, polygons):
    counted = lines([len(polygon), *polygon] for polygon in polygons)
    if suffix == "obj":
        return lines(vertices, "v ") + lines(
            ([index - len(vertices) for index in polygon] for polygon in polygons), "f "
        )
    if suffix == "off":
        return f"OFF\n{len(vertices)} {len(polygons)} 0\n{lines(vertices)}{counted}"
    header = f"ply\nformat ascii 1.0\nelement vertex {len(vertices)}\n{lines('xyz', 'property float ')}"
    header += f"element face {len(polygons)}\nproperty list uchar int vertex_indices\nend_header\n"
    return header + lines(vertices) + counted


@pytest.mark.parametrize("suffix", ["obj", "off", "ply"])
@pytest.mark.parametrize("seed", range(5))
def test_a_star_keeps_its_area(suffix, seed, tmp_path):
    angles = np.linspace(0, 2 * np.pi, 9, endpoint=False)
    radii = np.random.default_rng(seed).uniform(5, 40, 9)
    outline = np.column_stack([radii * np.cos(angles), radii * np.sin(angles)])
    path = tmp_path / f"star.{suffix}"
    path.write_text(polygon_file(suffix, *prism(outline.tolist())))
    part = read_mesh(path, "mm").part

    top = (radii * np.roll(radii, 1)).sum() * np.sin(angles[1]) / 2
    sides = 5 * np.linalg.norm(outline - np.roll(outline, 1, axis=0), axis=1).sum()
    assert trimesh.Trimesh(part.vertices * 1000, part.faces).area == pytest.approx(2 * top + sides, rel=1e-5)


@pytest.mark.parametrize("colour", ["255 128 32", "1.0 0.502 0.1255"])
def test_obj_and_off_colours_are_read_in_either_range(colour, tmp_path):
    coloured = lines([*vertex, colour] for vertex in BOX.vertices.tolist())
    texts = {
        "a.obj": lines(([row] for row in coloured.splitlines()), "v ") + lines(BOX.faces + 1, "f "),
        "b.off": f"COFF\n8 12 0\n{coloured}{lines(BOX.faces, '3 ')}",
        "c.off": f"OFF 8 12 0\n{lines(BOX.vertices)}{lines(([*face, colour] for face in BOX.faces), '3 ')}",
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
        assert np.unique(read_mesh(tmp_path / name).colours, axis=0).tolist() == [ORANGE]


@pytest.fixture
def gltf(tmp_path):
    """Reads a box whose texture is white on the left and blue on the right. All its vertices lie on the left."""

    def uri(content):
        return "data:application/octet-stream;base64," + base64.b64encode(content).decode()

    def read(material, vertex_colour=None, damaged=False, **more):
        arrays = {
            "POSITION": BOX.triangles.reshape(-1, 3) / 1000,
            "TEXCOORD_0": np.full((36, 2), 0.25),
            "TEXCOORD_1": np.full((36, 2), 0.75),
        }
        if vertex_colour:
            arrays["COLOR_0"] = np.tile(vertex_colour, (36, 1))
        contents = [array.astype("<f4").tobytes() for array in arrays.values()]
        texture = np.array([[[255, 255, 255], [0, 0, 255]]], np.uint8).repeat(8, axis=0).repeat(4, axis=1)
        primitive = {"attributes": {name: index for index, name in enumerate(arrays)}}
        document = {
            "asset": {"version": "2.0"},
            "scenes": [{"nodes": [0]}],
            "nodes": [{"mesh": 0}],
            "meshes": [{"primitives": [primitive if material is None else primitive | {"material": 0}]}],
            "materials": [{"pbrMetallicRoughness": material or {}}],
            "textures": [{"source": 0}],
            "images": [{"name": "label", "uri": uri(encode_image(texture, ".png")[: 45 if damaged else None])}],
            "buffers": [{"uri": uri(content), "byteLength": len(content)} for content in contents],
            "bufferViews": [{"buffer": index, "byteLength": len(content)} for index, content in enumerate(contents)],
            "accessors": [
                {"bufferView": index, "componentType": 5126, "count": 36, "type": f"VEC{array.shape[1]}"}
                for index, array in enumerate(arrays.values())
            ],
        }
        (tmp_path / "box.gltf").write_text(json.dumps(document | more))
        return np.unique(read_mesh(tmp_path / "box.gltf").colours, axis=0).tolist()

    return read


def test_gltf_colours_are_the_linear_product_of_all_their_sources(gltf):
    texture = {"index": 0}
    assert gltf({}) == [[255, 255, 255]]
    assert gltf({"baseColorFactor": [*LINEAR_ORANGE, 1]}) == [ORANGE]
    assert gltf(None, LINEAR_ORANGE) == gltf({}, LINEAR_ORANGE) == [ORANGE]
    assert gltf({"baseColorFactor": [*LINEAR_ORANGE, 1], "baseColorTexture": texture}) == [ORANGE]
    assert gltf({"baseColorFactor": [0, 1, 1, 1], "baseColorTexture": texture}, LINEAR_ORANGE) == [[0, 128, 32]]


@pytest.mark.parametrize("transform", [{"offset": [0.5, 0]}, {"scale": [3, 1]}, {"rotation": np.pi}, {"texCoord": 1}])
def test_a_gltf_texture_is_placed_as_its_transform_says(gltf, transform):
    assert gltf({"baseColorTexture": {"index": 0, "extensions": {"KHR_texture_transform": transform}}}) == [[0, 0, 255]]


def test_what_cannot_be_read_of_a_gltf_is_named(gltf):
    with pytest.raises(UserError, match="texture label is damaged"):
        gltf({"baseColorTexture": {"index": 0}}, damaged=True)
    with pytest.raises(UserError, match="EXT_meshopt_compression"):
        gltf({}, extensionsRequired=["EXT_meshopt_compression"])


def test_3mf_dae_and_draco_have_their_own_units(tmp_path):
    in_metres = BOX.copy().apply_scale(0.001)
    BOX.export(tmp_path / "box.3mf")
    dae = BOX.export(file_type="dae").replace(b"<asset>", b'<asset><unit meter="0.001" name="millimeter"/>')
    (tmp_path / "box.dae").write_bytes(dae)
    (tmp_path / "box.glb").write_bytes(in_metres.export(file_type="glb", extension_draco=True))
    assert b"KHR_draco" in (tmp_path / "box.glb").read_bytes()
    for name in ("box.3mf", "box.dae", "box.glb"):
        assert np.ptp(read_mesh(tmp_path / name).part.vertices, axis=0) == pytest.approx(in_metres.extents, abs=1e-4)


@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        ("stl", {}),
        ("stl", {"file_type": "stl_ascii"}),
        ("ply", {}),
        ("ply", {"encoding": "ascii"}),
        *((suffix, {}) for suffix in ("off", "obj", "glb", "3mf", "dae")),
    ],
)
def test_a_file_that_is_cut_short_is_refused(suffix, options, tmp_path):
    path = tmp_path / f"ball.{suffix}"
    trimesh.creation.icosphere(2, 0.02).export(path, **options)
    content = path.read_bytes()
    for fraction in np.random.default_rng(0).uniform(0.3, 0.8, 8):
        path.write_bytes(content[: int(fraction * len(content))].rstrip(b"\n"))
        with pytest.raises(UserError, match="cut short"):
            read_mesh(path)


def test_guessed_units_are_pointed_out(tmp_path, capsys):
    BOX.export(tmp_path / "box.stl")
    read_mesh(tmp_path / "box.stl", "mm")
    assert not capsys.readouterr().err
    read_mesh(tmp_path / "box.stl")
    assert "millimetres are a guess. If it is not 75 mm across, give --units" in capsys.readouterr().err

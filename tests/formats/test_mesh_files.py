"""A box of 10 x 6 x 4 cm, red at its low x end and blue at the other, in the forms that people have."""

import struct
import sys

import numpy as np
import pytest
import trimesh
from PIL import Image
from pxr import Sdf, Usd, UsdGeom, UsdShade, UsdUtils

from perception.errors import UserError
from perception.formats.meshes import read_mesh
from perception.render.config import RenderConfig
from perception.render.frame_generator import load_assets
from perception.scene.assets import describe
from perception.scene.config import PartRanges
from perception.scene.layout import lying_pose

SIZE, RED, BLUE = np.array([0.1, 0.06, 0.04]), (255, 0, 0), (0, 0, 255)
BOX = trimesh.creation.box(SIZE)
LOW_END = BOX.face_normals[:, 0] < -0.5


def end_colours(mesh):
    """As the renderer would draw the two ends."""
    corners, colours = mesh.part.vertices[mesh.part.faces], []
    for face in mesh.part.faces[[corners[..., 0].sum(axis=1).argmin(), corners[..., 0].sum(axis=1).argmax()]]:
        if mesh.texture is None:
            colours.append(mesh.colours[face].mean(axis=0))
        else:
            colours.append(mesh.texture[*(mesh.uv[face].mean(axis=0)[::-1] % 1 * mesh.texture.shape[:2]).astype(int)])
    return np.array(colours, float)


def check(path, ends=(RED, BLUE), units=None):
    mesh = read_mesh(path, units)
    assert np.ptp(mesh.part.vertices, axis=0) == pytest.approx(SIZE, abs=1e-6)
    assert trimesh.Trimesh(mesh.part.vertices, mesh.part.faces).volume == pytest.approx(SIZE.prod(), rel=1e-4)
    assert mesh.colours is None if ends is None else end_colours(mesh) == pytest.approx(np.array(ends), abs=3)
    return mesh


def two_tone(path):
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(np.array([[RED] * 8 + [BLUE] * 8] * 16, np.uint8)).save(path)


def obj(folder, materials, low="", rest="", shift=0):
    """The low end is on the left half of a texture, and the other faces are on the right."""
    lines = [
        "mtllib box.mtl",
        *(f"v {x} {y} {z}" for x, y, z in BOX.vertices),
        f"vt {0.25 + shift} 0.5",
        f"vt {0.75 + shift} 0.5",
    ]
    for choice, faces, place in ((low, BOX.faces[LOW_END], 1), (rest, BOX.faces[~LOW_END], 2)):
        lines += [f"usemtl {choice}"] * bool(choice) + [
            "f " + " ".join(f"{it + 1}/{place}" for it in face) for face in faces
        ]
    (folder / "box.mtl").write_text(materials)
    (folder / "box.obj").write_text("\n".join(lines) + "\n")
    two_tone(folder / "Textures/two tone.png")
    return folder / "box.obj"


TEXTURED = "newmtl a\nKd 1 1 1\nmap_Kd Textures/two tone.png\n"


@pytest.mark.parametrize(
    ("materials", "low", "rest"),
    [
        (TEXTURED, "a", ""),
        (TEXTURED, "", ""),
        (TEXTURED.replace("Textures/", "C:\\Users\\me\\textures\\").replace(".png", ".PNG"), "a", ""),
        (TEXTURED.replace("map_Kd", "map_Kd -bm 1.0 -clamp off"), "a", ""),
        ("newmtl a\nKd 1 0 0\nnewmtl b\nKd 0 0 1\n", "a", "b"),
        (TEXTURED + "newmtl b\nKd 0 0 1\n", "a", "b"),
        (TEXTURED + TEXTURED.replace("mtl a", "mtl b"), "a", "b"),
    ],
    ids=["plain", "never selected", "windows path", "options", "two colours", "texture and colour", "shared texture"],
)
def test_obj_materials(materials, low, rest, tmp_path):
    check(obj(tmp_path, materials, low, rest))


def test_a_texture_that_wraps_still_does_in_an_atlas(tmp_path):
    check(obj(tmp_path, "newmtl b\nKd 1 0 0\n" + TEXTURED, "b", "a", shift=3))


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-8", "\r"), ("utf-16", "\r\n"), ("cp1252", "\n")]
)
def test_text_formats_however_they_were_saved(encoding, newline, tmp_path):
    obj(tmp_path, TEXTURED, "a")
    (tmp_path / "box.ply").write_bytes(BOX.export(file_type="ply", encoding="ascii"))
    (tmp_path / "box.stl").write_text(BOX.export(file_type="stl_ascii"))
    for name in ("box.obj", "box.mtl", "box.ply", "box.stl"):
        text = "# pièce\n" * (name[-3:] in ("obj", "mtl")) + (tmp_path / name).read_text()
        (tmp_path / name).write_text(text, encoding, newline=newline)
    check(tmp_path / "box.obj")
    check((tmp_path / "box.ply").rename(tmp_path / "Boîte 1.PLY"), None)
    check(tmp_path / "box.stl", None)


def test_what_would_lose_the_look_is_named(tmp_path):
    with pytest.raises(UserError, match="never says which face"):
        read_mesh(obj(tmp_path, TEXTURED + "newmtl b\n"))
    with pytest.raises(UserError, match="selects the material c"):
        read_mesh(obj(tmp_path, TEXTURED, "c"))
    path = obj(tmp_path, TEXTURED, "a")
    (tmp_path / "Textures/two tone.png").write_bytes(b"\x89PNG")
    with pytest.raises(UserError, match=r"two tone\.png, which is damaged"):
        read_mesh(path)


@pytest.mark.parametrize("suffix", ["ply", "obj", "glb"])
def test_vertex_colours(suffix, tmp_path):
    colours = np.where(BOX.vertices[:, :1] < 0, RED, BLUE)
    trimesh.Trimesh(BOX.vertices, BOX.faces, vertex_colors=colours).export(tmp_path / f"box.{suffix}")
    check(tmp_path / f"box.{suffix}")


def test_a_glbs_nodes_are_placed_and_keep_their_materials(tmp_path):
    scene = trimesh.Scene()
    for side, colour in ((-1, RED), (1, BLUE)):
        half = trimesh.creation.box(SIZE * (500, 1000, 1000))
        half.visual = trimesh.visual.TextureVisuals(
            material=trimesh.visual.material.PBRMaterial(baseColorFactor=colour)
        )
        place = np.diag([0.001 * side, 0.001, 0.001, 1])
        place[0, 3] = side * 0.025
        scene.add_geometry(half, transform=place)
    scene.export(tmp_path / "box.glb")
    assert check(tmp_path / "box.glb").up == "y"


def usd_box(path):
    """In centimetres, with y up, as a scaled instance."""
    stage = Usd.Stage.CreateNew(str(path))
    UsdGeom.SetStageMetersPerUnit(stage, 0.01)
    UsdGeom.SetStageUpAxis(stage, "Y")
    UsdGeom.Xform.Define(stage, "/Part").AddScaleOp().Set((2, 2, 2))
    mesh = UsdGeom.Mesh.Define(stage, "/Part/Box")
    mesh.CreatePointsAttr((BOX.vertices * 50).tolist())
    mesh.CreateFaceVertexCountsAttr([3] * 12)
    mesh.CreateFaceVertexIndicesAttr(BOX.faces.ravel().tolist())
    UsdGeom.Cube.Define(stage, "/Collider").CreatePurposeAttr("guide")
    return stage, mesh


def usd_material(stage, name, colour=None):
    material, shader = UsdShade.Material.Define(stage, f"/{name}"), UsdShade.Shader.Define(stage, f"/{name}/Surface")
    shader.CreateIdAttr("UsdPreviewSurface")
    material.CreateSurfaceOutput().ConnectToSource(shader.ConnectableAPI(), "surface")
    diffuse = shader.CreateInput("diffuseColor", Sdf.ValueTypeNames.Color3f)
    if colour:
        diffuse.Set(colour)
    else:
        image = UsdShade.Shader.Define(stage, f"/{name}/Image")
        image.CreateInput("file", Sdf.ValueTypeNames.Asset).Set("./skin.png")
        diffuse.ConnectToSource(image.CreateOutput("rgb", Sdf.ValueTypeNames.Float3))
    return material


def test_usd_with_display_colours_its_units_and_its_up_axis(tmp_path):
    stage, mesh = usd_box(tmp_path / "box.usdc")
    mesh.CreateDisplayColorPrimvar("uniform").Set(np.where(LOW_END[:, None], (1, 0, 0), (0, 0, 0.214)).tolist())
    stage.Save()
    assert check(tmp_path / "box.usdc", (RED, (0, 0, 127)), "cm").up == "y"


def test_usd_with_a_texture_and_a_subset_packed_or_not(tmp_path):
    stage, mesh = usd_box(tmp_path / "box.usda")
    two_tone(tmp_path / "skin.png")
    places = UsdGeom.PrimvarsAPI(mesh).CreatePrimvar("st", Sdf.ValueTypeNames.TexCoord2fArray, "faceVarying")
    places.Set([(0.75, 0.5)] * 36)
    binding = UsdShade.MaterialBindingAPI.Apply(mesh.GetPrim())
    binding.Bind(usd_material(stage, "Skin"))
    subset = binding.CreateMaterialBindSubset("end", np.flatnonzero(LOW_END).tolist())
    UsdShade.MaterialBindingAPI.Apply(subset.GetPrim()).Bind(usd_material(stage, "Paint", (1, 0, 0)))
    stage.Save()
    UsdUtils.CreateNewUsdzPackage(str(tmp_path / "box.usda"), str(tmp_path / "box.usdz"))
    check(tmp_path / "box.usda")
    (tmp_path / "skin.png").unlink()
    check(tmp_path / "box.usdz")
    with pytest.raises(UserError, match=r"skin\.png, which is not there"):
        read_mesh(tmp_path / "box.usda")


def test_usd_polygons_keep_their_area_whatever_their_shape(rng, tmp_path):
    for number in range(10):
        count = int(rng.integers(6, 14))
        angles, radii = (np.arange(count) + rng.uniform(0, 0.9, count)) * 2 * np.pi / count, rng.uniform(0.2, 2, count)
        ring = np.column_stack([radii * np.cos(angles), radii * np.sin(angles), 0 * angles])
        stage, mesh = usd_box(tmp_path / f"{number}.usda")
        mesh.GetPointsAttr().Set(ring.tolist())
        mesh.GetFaceVertexCountsAttr().Set([count])
        mesh.GetFaceVertexIndicesAttr().Set(list(range(count)))
        stage.Save()
        part, area = read_mesh(tmp_path / f"{number}.usda").part, np.cross(ring, np.roll(ring, -1, 0))[:, 2].sum() / 2
        assert trimesh.Trimesh(part.vertices, part.faces).area == pytest.approx(area * 0.02**2, rel=1e-5)


def test_usd_that_is_not_whole_is_refused(tmp_path):
    stage, _ = usd_box(tmp_path / "box.usda")
    UsdGeom.Sphere.Define(stage, "/Knob")
    stage.Save()
    with pytest.raises(UserError, match="/Knob is a Sphere"):
        read_mesh(tmp_path / "box.usda")
    stage.DefinePrim("/Lid").GetReferences().AddReference("./lid.usda")
    stage.Save()
    with pytest.raises(UserError, match=r"incomplete.*lid\.usda"):
        read_mesh(tmp_path / "box.usda")


def step_box(prefix, scale):
    rows = []

    def row(text):
        rows.append(f"#{len(rows) + 1}={text};")
        return f"#{len(rows)}"

    def triple(kind, values):
        return row(f"{kind}('',({','.join(f'{it:.6f}' for it in values)}))")

    points, faces = [triple("CARTESIAN_POINT", it * scale) for it in BOX.vertices], []
    for face, normal in zip(BOX.faces, BOX.face_normals, strict=True):
        axes = ",".join(triple("DIRECTION", it) for it in (normal, np.roll(normal, 1)))
        plane = row(f"PLANE('',{row(f'AXIS2_PLACEMENT_3D({QUOTES},{points[face[0]]},{axes})')})")
        loop = row(f"POLY_LOOP('',({','.join(points[it] for it in face)}))")
        faces.append(row(f"FACE_SURFACE('',({row(f'FACE_OUTER_BOUND({QUOTES},{loop},.T.)')}),{plane},.T.)"))
    shell = row(f"CLOSED_SHELL('',({','.join(faces)}))")
    solid, unit = row(f"FACETED_BREP('',{shell})"), row(f"(LENGTH_UNIT()NAMED_UNIT(*)SI_UNIT({prefix},.METRE.))")
    space = row(
        f"(GEOMETRIC_REPRESENTATION_CONTEXT(3)GLOBAL_UNIT_ASSIGNED_CONTEXT(({unit}))REPRESENTATION_CONTEXT('',''))"
    )
    shape, use = row(f"FACETED_BREP_SHAPE_REPRESENTATION('',({solid}),{space})"), row("APPLICATION_CONTEXT('')")
    product = row(f"PRODUCT('box','box','',({row(f'PRODUCT_CONTEXT({QUOTES},{use},{QUOTES})')}))")
    version, stage = (
        row(f"PRODUCT_DEFINITION_FORMATION('','',{product})"),
        row(f"PRODUCT_DEFINITION_CONTEXT('',{use},'')"),
    )
    defined = row(f"PRODUCT_DEFINITION('','',{version},{stage})")
    row(f"SHAPE_DEFINITION_REPRESENTATION({row(f'PRODUCT_DEFINITION_SHAPE({QUOTES},{QUOTES},{defined})')},{shape})")
    header = "FILE_DESCRIPTION((''),'2;1');FILE_NAME('','',(''),(''),'','','');FILE_SCHEMA(('AUTOMOTIVE_DESIGN'));"
    return "\n".join(["ISO-10303-21;", "HEADER;", header, "ENDSEC;", "DATA;", *rows, "ENDSEC;", "END-ISO-10303-21;"])


QUOTES = "''"


@pytest.mark.parametrize(("prefix", "scale"), [(".MILLI.", 1000), (".CENTI.", 100)])
def test_step_brings_its_own_units(prefix, scale, tmp_path, monkeypatch):
    (tmp_path / "box.STP").write_text(step_box(prefix, scale))
    assert check(tmp_path / "box.STP", None, "mm").up == "z"
    monkeypatch.setitem(sys.modules, "cascadio", None)
    with pytest.raises(UserError, match="pip install cascadio"):
        read_mesh(tmp_path / "box.STP")


@pytest.mark.parametrize("suffix", ["ply", "obj", "glb"])
def test_a_point_cloud_is_called_one(suffix, tmp_path):
    trimesh.PointCloud(BOX.vertices).export(tmp_path / f"scan.{suffix}")
    with pytest.raises(UserError, match="is a point cloud"):
        read_mesh(tmp_path / f"scan.{suffix}")


def test_too_many_triangles_are_refused_by_the_header(tmp_path):
    (tmp_path / "a.ply").write_text("ply\nformat ascii 1.0\nelement vertex 9\nelement face 90000000\nend_header\n")
    with (tmp_path / "a.stl").open("wb") as file:
        file.write(bytes(80) + struct.pack("<I", 6_000_000))
        file.truncate(84 + 50 * 6_000_000)
    for name in ("a.ply", "a.stl"):
        with pytest.raises(UserError, match="the limit is 5,000,000"):
            read_mesh(tmp_path / name)


def test_a_part_with_y_up_and_a_far_origin_is_noticed_and_stands_once_told(rng, tmp_path):
    cone = trimesh.creation.cone(0.05, 0.08, sections=7)
    trimesh.Trimesh(cone.vertices[:, [1, 2, 0]] + (40, 0, 30), cone.faces).export(tmp_path / "cone.ply")
    told = describe(load_assets(RenderConfig(tmp_path / "cone.ply", symmetry="none")).mesh)
    assert all(it in told for it in ("give --up y", "origin is 50.00 m away"))
    assets = load_assets(RenderConfig(tmp_path / "cone.ply", symmetry="none", up="y"))
    pose = lying_pose(assets.bodies[0], PartRanges(upright=1, resting=0, any=0, tilt_deg=(0, 0)), np.zeros(2), rng)
    assert pose[2, :3] == pytest.approx([0, 1, 0], abs=1e-9)
    assert "--up" not in describe(assets.mesh)

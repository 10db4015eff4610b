"""A box of 10 x 6 x 4 cm, red at its low x end and blue at the other, in the file formats that people have."""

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
from perception.scene.config import PartRanges
from perception.scene.layout import lying_pose

SIZE = np.array([0.1, 0.06, 0.04])
BOX = trimesh.creation.box(SIZE)
IS_LOW_END = BOX.face_normals[:, 0] < -0.5  # For each face.
RED = (255, 0, 0)
BLUE = (0, 0, 255)


def face_colour(mesh, face):
    """The colour at a face's centre, as the renderer would draw it."""
    if mesh.texture is None:
        return mesh.colours[face].mean(axis=0)
    u, v = mesh.uv[face].mean(axis=0) % 1
    height, width = mesh.texture.shape[:2]
    return mesh.texture[int(v * height), int(u * width)]


def assert_is_the_box(mesh, end_colours=(RED, BLUE)):
    """`end_colours` is None for a box that should have no colours."""
    vertices = mesh.part.vertices
    faces = mesh.part.faces
    assert np.ptp(vertices, axis=0) == pytest.approx(SIZE, abs=1e-6)
    assert trimesh.Trimesh(vertices, faces).volume == pytest.approx(SIZE.prod(), rel=1e-4)
    if end_colours is None:
        assert mesh.colours is None
        return
    face_x = vertices[faces, 0].mean(axis=1)
    colours = [face_colour(mesh, faces[face_x.argmin()]), face_colour(mesh, faces[face_x.argmax()])]
    assert np.array(colours, float) == pytest.approx(np.array(end_colours), abs=3)


def write_two_tone_texture(path):
    """Its left half is red, and its right half blue."""
    texture = np.empty((16, 16, 3), np.uint8)
    texture[:, :8] = RED
    texture[:, 8:] = BLUE
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(texture).save(path)


# OBJ, PLY, STL and glTF


def obj_face_lines(faces, material, uv_number):
    lines = [f"usemtl {material}"] if material else []
    for face in faces:
        corners = [f"{vertex + 1}/{uv_number}" for vertex in face]
        lines.append("f " + " ".join(corners))
    return lines


def write_obj(folder, library, low_end_material=None, other_material=None, u_shift=0):
    """Writes the box with the MTL text `library`. The low end maps to a texture's left half, the rest to its right."""
    lines = ["mtllib box.mtl"]
    lines += [f"v {x} {y} {z}" for x, y, z in BOX.vertices]
    lines += [f"vt {0.25 + u_shift} 0.5", f"vt {0.75 + u_shift} 0.5"]
    lines += obj_face_lines(BOX.faces[IS_LOW_END], low_end_material, uv_number=1)
    lines += obj_face_lines(BOX.faces[~IS_LOW_END], other_material, uv_number=2)
    (folder / "box.obj").write_text("\n".join(lines) + "\n")
    (folder / "box.mtl").write_text(library)
    write_two_tone_texture(folder / "Textures/two tone.png")
    return folder / "box.obj"


def textured_material(name, texture="Textures/two tone.png"):
    return f"newmtl {name}\nKd 1 1 1\nmap_Kd {texture}\n"


RED_MATERIAL = "newmtl red\nKd 1 0 0\n"
BLUE_MATERIAL = "newmtl blue\nKd 0 0 1\n"


@pytest.mark.parametrize(
    ("library", "low_end_material", "other_material"),
    [
        pytest.param(textured_material("a"), "a", None, id="plain"),
        pytest.param(textured_material("a"), None, None, id="never selected"),
        pytest.param(textured_material("a", r"C:\Users\me\textures\two tone.PNG"), "a", None, id="windows path"),
        pytest.param(textured_material("a", "-bm 1.0 -clamp off Textures/two tone.png"), "a", None, id="options"),
        pytest.param(RED_MATERIAL + BLUE_MATERIAL, "red", "blue", id="two colours"),
        pytest.param(textured_material("a") + BLUE_MATERIAL, "a", "blue", id="texture and colour"),
        pytest.param(textured_material("a") + textured_material("b"), "a", "b", id="shared texture"),
    ],
)
def test_an_obj_file_keeps_its_materials(library, low_end_material, other_material, tmp_path):
    path = write_obj(tmp_path, library, low_end_material, other_material)
    assert_is_the_box(read_mesh(path))


def test_a_texture_that_wraps_around_still_does_in_an_atlas(tmp_path):
    path = write_obj(tmp_path, RED_MATERIAL + textured_material("a"), "red", "a", u_shift=3)
    assert_is_the_box(read_mesh(path))


@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8-sig", "\r\n"), ("utf-8", "\r"), ("utf-16", "\r\n"), ("cp1252", "\n")],
)
def test_text_formats_are_read_however_they_were_saved(encoding, newline, tmp_path):
    write_obj(tmp_path, textured_material("a"), "a")
    texts = {
        "box.obj": "# pièce\n" + (tmp_path / "box.obj").read_text(),
        "box.mtl": "# pièce\n" + (tmp_path / "box.mtl").read_text(),
        "Boîte 1.PLY": BOX.export(file_type="ply", encoding="ascii").decode(),
        "box.stl": BOX.export(file_type="stl_ascii"),
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text, encoding, newline=newline)

    assert_is_the_box(read_mesh(tmp_path / "box.obj"))
    assert_is_the_box(read_mesh(tmp_path / "Boîte 1.PLY"), end_colours=None)
    assert_is_the_box(read_mesh(tmp_path / "box.stl"), end_colours=None)


def test_several_materials_that_are_never_selected_are_refused(tmp_path):
    path = write_obj(tmp_path, textured_material("a") + "newmtl b\n")
    with pytest.raises(UserError, match="never says which face"):
        read_mesh(path)


def test_an_unknown_material_is_named(tmp_path):
    path = write_obj(tmp_path, textured_material("a"), "c")
    with pytest.raises(UserError, match="selects the material c"):
        read_mesh(path)


def test_a_damaged_texture_is_named(tmp_path):
    path = write_obj(tmp_path, textured_material("a"), "a")
    (tmp_path / "Textures/two tone.png").write_bytes(b"\x89PNG")
    with pytest.raises(UserError, match=r"two tone\.png, which is damaged"):
        read_mesh(path)


@pytest.mark.parametrize("suffix", ["ply", "obj", "glb"])
def test_vertex_colours_are_kept(suffix, tmp_path):
    path = tmp_path / f"box.{suffix}"
    colours = np.where(BOX.vertices[:, :1] < 0, RED, BLUE)
    trimesh.Trimesh(BOX.vertices, BOX.faces, vertex_colors=colours).export(path)
    assert_is_the_box(read_mesh(path))


def test_the_nodes_of_a_glb_file_are_placed_and_keep_their_materials(tmp_path):
    scene = trimesh.Scene()
    for direction, colour in ((-1, RED), (1, BLUE)):
        half_in_millimetres = trimesh.creation.box(SIZE * (500, 1000, 1000))
        material = trimesh.visual.material.PBRMaterial(baseColorFactor=colour)
        half_in_millimetres.visual = trimesh.visual.TextureVisuals(material=material)
        transform = np.diag([0.001 * direction, 0.001, 0.001, 1])  # The red half is also mirrored.
        transform[0, 3] = direction * SIZE[0] / 4
        scene.add_geometry(half_in_millimetres, transform=transform)
    scene.export(tmp_path / "box.glb")

    mesh = read_mesh(tmp_path / "box.glb")

    assert_is_the_box(mesh)
    assert mesh.up == "y"


@pytest.mark.parametrize("suffix", ["ply", "obj", "glb"])
def test_a_point_cloud_is_called_one(suffix, tmp_path):
    path = tmp_path / f"scan.{suffix}"
    trimesh.PointCloud(BOX.vertices).export(path)
    with pytest.raises(UserError, match="is a point cloud"):
        read_mesh(path)


def test_too_many_triangles_are_refused_from_the_header_alone(tmp_path):
    ply = tmp_path / "a.ply"
    ply.write_text("ply\nformat ascii 1.0\nelement vertex 9\nelement face 90000000\nend_header\n")
    stl = tmp_path / "a.stl"
    triangle_count = 6_000_000
    with stl.open("wb") as file:
        file.write(bytes(80) + struct.pack("<I", triangle_count))
        file.truncate(84 + 50 * triangle_count)

    for path in (ply, stl):
        with pytest.raises(UserError, match="the limit is 5,000,000"):
            read_mesh(path)


def test_a_part_with_y_up_and_a_far_origin_is_pointed_out_and_stands_once_up_is_given(rng, tmp_path):
    path = tmp_path / "cone.ply"
    cone = trimesh.creation.cone(0.05, 0.08, sections=7)
    vertices_with_y_up = cone.vertices[:, [1, 2, 0]]
    trimesh.Trimesh(vertices_with_y_up + np.array([40, 0, 30]), cone.faces).export(path)

    description = load_assets(RenderConfig(path, symmetry="none")).describe()
    assert "give --up y" in description
    assert "origin is 50.00 m away" in description

    assets = load_assets(RenderConfig(path, symmetry="none", up="y"))
    always_upright = PartRanges(upright=1, resting=0, any=0, tilt_deg=(0, 0))
    world_from_part = lying_pose(assets.bodies[0], always_upright, np.zeros(2), rng)
    assert world_from_part[2, :3] == pytest.approx([0, 1, 0], abs=1e-9)
    assert "--up" not in assets.describe()


# USD

METRES_PER_USD_POINT = 0.02  # The stage is in centimetres, and the mesh's parent scales it by 2.


def create_usd_box(path):
    """Returns an unsaved stage with y up and its mesh. The stage also has a collider, which is not rendered."""
    stage = Usd.Stage.CreateNew(str(path))
    UsdGeom.SetStageMetersPerUnit(stage, 0.01)
    UsdGeom.SetStageUpAxis(stage, "Y")
    UsdGeom.Xform.Define(stage, "/Part").AddScaleOp().Set((2, 2, 2))
    usd_mesh = UsdGeom.Mesh.Define(stage, "/Part/Box")
    usd_mesh.CreatePointsAttr((BOX.vertices / METRES_PER_USD_POINT).tolist())
    usd_mesh.CreateFaceVertexCountsAttr([3] * len(BOX.faces))
    usd_mesh.CreateFaceVertexIndicesAttr(BOX.faces.ravel().tolist())
    UsdGeom.Cube.Define(stage, "/Collider").CreatePurposeAttr("guide")
    return stage, usd_mesh


def define_usd_material(stage, name, colour=None, texture=None):
    material = UsdShade.Material.Define(stage, f"/{name}")
    shader = UsdShade.Shader.Define(stage, f"/{name}/Surface")
    shader.CreateIdAttr("UsdPreviewSurface")
    material.CreateSurfaceOutput().ConnectToSource(shader.ConnectableAPI(), "surface")
    diffuse = shader.CreateInput("diffuseColor", Sdf.ValueTypeNames.Color3f)
    if texture is None:
        diffuse.Set(colour)
    else:
        texture_node = UsdShade.Shader.Define(stage, f"/{name}/Image")
        texture_node.CreateInput("file", Sdf.ValueTypeNames.Asset).Set(texture)
        diffuse.ConnectToSource(texture_node.CreateOutput("rgb", Sdf.ValueTypeNames.Float3))
    return material


def test_usd_brings_its_display_colours_its_units_and_its_up_axis(tmp_path):
    stage, usd_mesh = create_usd_box(tmp_path / "box.usdc")
    linear_colours = np.where(IS_LOW_END[:, None], (1, 0, 0), (0, 0, 0.214))
    usd_mesh.CreateDisplayColorPrimvar("uniform").Set(linear_colours.tolist())
    stage.Save()

    mesh = read_mesh(tmp_path / "box.usdc", units="cm")

    assert_is_the_box(mesh, end_colours=(RED, (0, 0, 127)))
    assert mesh.up == "y"


def test_usd_brings_a_texture_and_a_subsets_material_whether_packaged_or_not(tmp_path):
    loose = tmp_path / "box.usda"
    package = tmp_path / "box.usdz"
    stage, usd_mesh = create_usd_box(loose)
    write_two_tone_texture(tmp_path / "skin.png")
    uv = UsdGeom.PrimvarsAPI(usd_mesh).CreatePrimvar("st", Sdf.ValueTypeNames.TexCoord2fArray, "faceVarying")
    uv.Set([(0.75, 0.5)] * BOX.faces.size)
    binding = UsdShade.MaterialBindingAPI.Apply(usd_mesh.GetPrim())
    binding.Bind(define_usd_material(stage, "Skin", texture="./skin.png"))
    low_end = binding.CreateMaterialBindSubset("end", np.flatnonzero(IS_LOW_END).tolist())
    UsdShade.MaterialBindingAPI.Apply(low_end.GetPrim()).Bind(define_usd_material(stage, "Paint", colour=(1, 0, 0)))
    stage.Save()
    UsdUtils.CreateNewUsdzPackage(str(loose), str(package))

    assert_is_the_box(read_mesh(loose))

    (tmp_path / "skin.png").unlink()
    assert_is_the_box(read_mesh(package))
    with pytest.raises(UserError, match=r"skin\.png, which is not there"):
        read_mesh(loose)


def random_star_polygon(rng):
    """(corners, 3) in the xy plane. It is usually concave, and never crosses itself."""
    count = int(rng.integers(6, 14))
    angles = (np.arange(count) + rng.uniform(0, 0.9, count)) * 2 * np.pi / count
    radii = rng.uniform(0.2, 2, count)
    return np.column_stack([radii * np.cos(angles), radii * np.sin(angles), np.zeros(count)])


def test_usd_polygons_keep_their_area_whatever_their_shape(rng, tmp_path):
    for number in range(10):
        path = tmp_path / f"{number}.usda"
        corners = random_star_polygon(rng)
        stage, usd_mesh = create_usd_box(path)
        usd_mesh.GetPointsAttr().Set(corners.tolist())
        usd_mesh.GetFaceVertexCountsAttr().Set([len(corners)])
        usd_mesh.GetFaceVertexIndicesAttr().Set(list(range(len(corners))))
        stage.Save()

        part = read_mesh(path).part

        shoelace_area = np.cross(corners, np.roll(corners, -1, axis=0))[:, 2].sum() / 2
        area = trimesh.Trimesh(part.vertices, part.faces).area
        assert area == pytest.approx(shoelace_area * METRES_PER_USD_POINT**2, rel=1e-5)


def test_usd_with_a_shape_that_is_not_a_mesh_is_refused(tmp_path):
    stage, _ = create_usd_box(tmp_path / "box.usda")
    UsdGeom.Sphere.Define(stage, "/Knob")
    stage.Save()
    with pytest.raises(UserError, match="/Knob is a Sphere"):
        read_mesh(tmp_path / "box.usda")


def test_usd_with_a_missing_reference_is_refused(tmp_path):
    stage, _ = create_usd_box(tmp_path / "box.usda")
    stage.DefinePrim("/Lid").GetReferences().AddReference("./lid.usda")
    stage.Save()
    with pytest.raises(UserError, match=r"incomplete.*lid\.usda"):
        read_mesh(tmp_path / "box.usda")


# STEP

STEP_TEMPLATE = """\
ISO-10303-21;
HEADER;
FILE_DESCRIPTION((''),'2;1');
FILE_NAME('','',(''),(''),'','','');
FILE_SCHEMA(('AUTOMOTIVE_DESIGN'));
ENDSEC;
DATA;
{entities}
ENDSEC;
END-ISO-10303-21;
"""


def step_box_text(unit_prefix, units_per_metre):
    """The box as a faceted solid, with the least product structure that a STEP reader accepts."""
    entities = []

    def add(entity):
        """Returns the reference by which other entities name it."""
        reference = f"#{len(entities) + 1}"
        entities.append(f"{reference}={entity};")
        return reference

    def add_vector(kind, vector):
        coordinates = ",".join(f"{value:.6f}" for value in vector)
        return add(f"{kind}('',({coordinates}))")

    points = [add_vector("CARTESIAN_POINT", vertex * units_per_metre) for vertex in BOX.vertices]
    faces = []
    for face, normal in zip(BOX.faces, BOX.face_normals, strict=True):
        z_axis = add_vector("DIRECTION", normal)
        x_axis = add_vector("DIRECTION", np.roll(normal, 1))
        placement = add(f"AXIS2_PLACEMENT_3D('',{points[face[0]]},{z_axis},{x_axis})")
        plane = add(f"PLANE('',{placement})")
        corners = ",".join(points[vertex] for vertex in face)
        loop = add(f"POLY_LOOP('',({corners}))")
        bound = add(f"FACE_OUTER_BOUND('',{loop},.T.)")
        faces.append(add(f"FACE_SURFACE('',({bound}),{plane},.T.)"))
    shell = add(f"CLOSED_SHELL('',({','.join(faces)}))")
    solid = add(f"FACETED_BREP('',{shell})")

    unit = add(f"(LENGTH_UNIT()NAMED_UNIT(*)SI_UNIT({unit_prefix},.METRE.))")
    space = add(
        f"(GEOMETRIC_REPRESENTATION_CONTEXT(3)GLOBAL_UNIT_ASSIGNED_CONTEXT(({unit}))REPRESENTATION_CONTEXT('',''))"
    )
    representation = add(f"FACETED_BREP_SHAPE_REPRESENTATION('',({solid}),{space})")

    application = add("APPLICATION_CONTEXT('')")
    product_context = add(f"PRODUCT_CONTEXT('',{application},'')")
    product = add(f"PRODUCT('box','box','',({product_context}))")
    formation = add(f"PRODUCT_DEFINITION_FORMATION('','',{product})")
    definition_context = add(f"PRODUCT_DEFINITION_CONTEXT('',{application},'')")
    definition = add(f"PRODUCT_DEFINITION('','',{formation},{definition_context})")
    shape = add(f"PRODUCT_DEFINITION_SHAPE('','',{definition})")
    add(f"SHAPE_DEFINITION_REPRESENTATION({shape},{representation})")
    return STEP_TEMPLATE.format(entities="\n".join(entities))


@pytest.mark.parametrize(("unit_prefix", "units_per_metre"), [(".MILLI.", 1000), (".CENTI.", 100)])
def test_step_brings_its_own_units(unit_prefix, units_per_metre, tmp_path):
    (tmp_path / "box.STP").write_text(step_box_text(unit_prefix, units_per_metre))

    mesh = read_mesh(tmp_path / "box.STP", units="mm")

    assert_is_the_box(mesh, end_colours=None)
    assert mesh.up == "z"


def test_step_without_its_extra_says_what_to_install(tmp_path, monkeypatch):
    (tmp_path / "box.STP").write_text(step_box_text(".MILLI.", 1000))
    monkeypatch.setitem(sys.modules, "cascadio", None)
    with pytest.raises(UserError, match="pip install cascadio"):
        read_mesh(tmp_path / "box.STP")

"""Imports frames that are laid out as Replicator's BasicWriter writes them."""

import json

import numpy as np
import pytest
from PIL import Image

from perception.formats.basic_writer import find_frames
from perception.formats.dataset import Dataset
from perception.formats.image_folders import read_image_folder, read_mask
from perception.formats.meshes import write_models
from perception.geometry.camera import Camera
from perception.geometry.poses import invert, orbit, random_rotation, rigid, transform
from perception.geometry.raster import draw_depth
from perception.metrics.pose import iou

CAMERA = Camera(160, 120, 200.0, 200.0, 83.5, 55.5)
METRES_PER_UNIT = 0.01
PRIM_UNITS_PER_METRE = 1000
PRIM_ORIGIN = np.array([0.3, 0, -0.1])  # In the mesh's frame.
BOX_FIELDS = [("semanticId", "<u4"), *((f"{axis}_{end}", "<f4") for end in ("min", "max") for axis in "xyz")]
BOX_TYPE = np.dtype([*BOX_FIELDS, ("transform", "<f4", (4, 4)), ("occlusionRatio", "<f4")])
LAYOUTS = {
    "flat": "{kind}_{number}",
    "by product": "Cam/{folder}/{kind}_{number}",
    "common": "{folder}/Cam_{kind}_{number}",
}


def write_frames(folder, part, layout="flat", colourized=True):
    """Three frames of the part, in pure red. Returns each one's `world_from_part`."""
    rng = np.random.default_rng(0)
    poses = [rigid(random_rotation(rng), rng.uniform(1, 2, 3)) for _ in range(3)]
    for number, world_from_part in enumerate(poses):

        def path(annotator, ending, number=number):
            kind, suffix = f"{annotator}{ending}".split(".")
            result = folder / f"{LAYOUTS[layout].format(folder=annotator, kind=kind, number=f'{number:04d}')}.{suffix}"
            result.parent.mkdir(parents=True, exist_ok=True)
            return result

        world_from_camera = orbit(transform(world_from_part, part.centre), 0.5, number, 0.6)
        mask = draw_depth(part, invert(world_from_camera) @ world_from_part, CAMERA) > 0
        Image.fromarray(np.uint8(np.where(mask[..., None], (255, 0, 0, 255), (0, 0, 90, 255)))).save(
            path("rgb", ".png")
        )

        key, empty_key = ("(140, 25, 255, 255)", "(0, 0, 0, 0)") if colourized else ("300", "0")
        ids = np.uint8(mask[..., None] * (140, 25, 255, 255)) if colourized else np.uint16(300 * mask)
        Image.fromarray(ids).save(path("instance_segmentation", ".png"))
        classes = {empty_key: {"class": "BACKGROUND"}, key: {"class": "valve"}}
        path("instance_segmentation", "_semantics_mapping.json").write_text(json.dumps(classes))
        path("instance_segmentation", "_mapping.json").write_text(
            json.dumps({empty_key: "BACKGROUND", key: "/World/Valve"})
        )

        stage_from_world = rigid(np.eye(3) / METRES_PER_UNIT)
        stage_from_prim = stage_from_world @ world_from_part @ rigid(np.eye(3) / PRIM_UNITS_PER_METRE, PRIM_ORIGIN)
        points = (part.vertices - PRIM_ORIGIN) * PRIM_UNITS_PER_METRE
        valve = (1, *points.min(axis=0), *points.max(axis=0), stage_from_prim.T, 0)
        table = (0, -1, -1, -1, 1, 1, 1, np.eye(4), -1)
        np.save(path("bounding_box_3d", ".npy"), np.array([table, valve], BOX_TYPE))
        path("bounding_box_3d", "_labels.json").write_text('{"0": {"class": "table"}, "1": {"class": "part,valve"}}')
        path("bounding_box_3d", "_prim_paths.json").write_text('["/World/Table", "/World/Valve"]')

        stage_from_camera = rigid(world_from_camera[:3, :3], world_from_camera[:3, 3] / METRES_PER_UNIT)
        # OpenGL's projection for CAMERA, whose principal point is 4 pixels right of the middle and 4 above it.
        projection = [[2.5, 0, 0, 0], [0, 10 / 3, 0, 0], [-0.05, -1 / 15, 0, -1], [0, 0, 0.01, 0]]
        camera_params = {
            "cameraModel": "pinhole",
            "cameraProjection": np.ravel(projection).tolist(),
            "cameraViewTransform": invert(stage_from_camera @ np.diag([1, -1, -1, 1])).T.ravel().tolist(),
            "metersPerSceneUnit": METRES_PER_UNIT,
            "renderProductResolution": [160, 120],
        }
        path("camera_params", ".json").write_text(json.dumps(camera_params))
    return poses


@pytest.fixture
def import_views(mesh, tmp_path):
    mesh_file = write_models(tmp_path / "models", mesh)
    return [
        "render",
        "--from-replicator",
        tmp_path / "written",
        "--mesh",
        mesh_file,
        "--n=6",
        "--workers=1",
        "--out",
        tmp_path / "data",
    ]


@pytest.mark.parametrize(("layout", "colourized"), [("flat", True), ("by product", False), ("common", True)])
def test_a_pose_encoders_labels_lie_on_the_part(layout, colourized, import_views, sim2real, mesh, tmp_path):
    write_frames(tmp_path / "written", mesh.part, layout, colourized)
    camera, _ = find_frames(tmp_path / "written")[0].read_camera()
    assert np.allclose(camera.matrix, CAMERA.matrix)
    sim2real(*import_views, "--label=Valve")
    for frame in Dataset(tmp_path / "data"):
        (instance,) = frame.instances
        assert iou(instance.mask, frame.rgb[..., 0] > 127) > 0.9
        assert iou(instance.mask, instance.visible) > 0.95


def test_a_visuomotor_encoder_gets_masks_and_positions(sim2real, mistake, mesh, tmp_path):
    poses = write_frames(tmp_path / "written", mesh.part)
    command = ["render", "--observation=pixels", "--from-replicator", tmp_path / "written", "--out", tmp_path / "data"]
    assert "the classes part, table, valve" in mistake(*command)
    sim2real(*command, "--label=valve")
    folder = read_image_folder(tmp_path / "data")
    middle = (mesh.part.vertices.min(axis=0) + mesh.part.vertices.max(axis=0)) / 2
    assert folder.label_names == ["part_x", "part_y", "part_z"]
    assert np.allclose(folder.labels, [transform(pose, middle) for pose in poses], atol=1e-4)
    for image, mask in zip(folder.files, folder.masks, strict=True):
        assert np.array_equal(read_mask(mask), np.array(Image.open(image))[..., 0] > 0)
    assert "holds other files" in mistake(*command, "--label=valve")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("camera_params_0001.json", None, "rgb_0001.png has no camera_params file"),
        ("camera_params_0001.json", '{"cameraModel": "fisheyePolynomial"}', "Only pinhole"),
        ("camera_params_0001.json", "[]", "camera_params_0001.json"),
        ("bounding_box_3d_0002.npy", "", "is damaged"),
        ("bounding_box_3d_0002.npy", "text", "bounding_box_3d_0002.npy"),
        ("instance_segmentation_0000.png", "", "is damaged"),
    ],
)
def test_a_missing_or_damaged_file_is_named(name, content, message, import_views, mistake, mesh, tmp_path):
    write_frames(tmp_path / "written", mesh.part)
    path = tmp_path / "written" / name
    if content is None:
        path.unlink()
    else:
        path.write_text(content)
    assert message in mistake(*import_views, "--label=valve")


def test_another_mesh_is_refused(import_views, mistake, cube, tmp_path):
    write_frames(tmp_path / "written", cube.part)
    assert "along its own axes, and the mesh is" in mistake(*import_views, "--label=valve")

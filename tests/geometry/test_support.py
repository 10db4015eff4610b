"""Resting a pose on a known table."""

import numpy as np
import pytest

from perception.errors import UserError
from perception.geometry.poses import invert, orbit, rigid, rotation_from_vector, transform
from perception.geometry.support import rest_on, unit_plane


def test_a_table_corrects_distance_and_tilt_but_leaves_a_lifted_part_alone(mesh, rng):
    part = mesh.part
    for _ in range(10):
        # The part stands on its own plane z = 0.
        part_from_camera = orbit(np.zeros(3), 0.8, azimuth=rng.uniform(0, 6), elevation=rng.uniform(0.4, 1.4))
        truth = invert(part_from_camera)
        plane = unit_plane(-3 * part_from_camera[2])  # Neither the scale nor the sign may matter.
        centre = transform(truth, part.centre)
        tilt = rotation_from_vector(truth[:3, :2] @ rng.uniform(-0.07, 0.07, 2))
        rotation = tilt @ truth[:3, :3]

        slightly_far = rigid(rotation, 1.06 * centre - rotation @ part.centre)
        assert rest_on(plane, part, slightly_far) == pytest.approx(truth, abs=4e-3)
        lifted = rigid(rotation, 0.7 * centre - rotation @ part.centre)
        assert rest_on(plane, part, lifted) is lifted


@pytest.mark.parametrize(("camera_height", "plane_weight"), [(0.1, 0.038), (0.5, 0.5), (0.95, 0.783)])
def test_an_uncertain_table_counts_for_less_from_a_low_camera(camera_height, plane_weight, cube):
    """The camera is 1 m from the cube, the estimate is 1 cm too far, and the table's height is known to 1 cm."""
    part_from_camera = orbit(np.zeros(3), 1.0, azimuth=0.3, elevation=np.arcsin(camera_height))
    truth = invert(part_from_camera)
    half_side = 0.015
    plane = unit_plane(part_from_camera[2] + (0, 0, 0, half_side))
    estimate = rigid(truth[:3, :3], 1.01 * truth[:3, 3])

    corrected = rest_on(plane, cube.part, estimate, plane_error=0.01)
    correction = 1.01 - np.linalg.norm(corrected[:3, 3])
    assert correction / 0.01 == pytest.approx(plane_weight, abs=0.02)


@pytest.mark.parametrize("plane", [(0, 0, 0, 1), (0, 0, 1, 0), (0, 1, 1), (0, np.nan, 1, 1)])
def test_impossible_planes_are_refused(plane):
    with pytest.raises(UserError, match="The plane is"):
        unit_plane(plane)

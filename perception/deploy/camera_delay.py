"""`deploy --camera-delay`: measures by how much the camera's frames lag the joint readings."""

import cv2
import numpy as np

from perception.deploy.session import CONTROL_PERIOD, Session
from perception.deploy.table_guard import straight_path
from perception.errors import require

_SWAY_AMPLITUDE = 0.2  # Radians.
_SWAY_PERIOD = 1.7  # Seconds. It is chosen so that the frames of each sway fall at other phases.
_NUM_SWAYS = 3
_CANDIDATE_DELAYS = np.arange(-0.1, 0.5, 0.002)  # Seconds.
_THUMBNAIL_SIZE = (64, 48)
_MIN_FRAMES = 15
_POLYNOMIAL_DEGREE = 5
_MAX_RESIDUAL_RATIO = 0.6  # Of the best delay's residual to the worst's. Above it, there is no clear minimum.


def measure_camera_delay(session: Session, centre: np.ndarray) -> float:
    """Sways the first joint about the positions `centre` (J,), and returns the camera's delay in seconds."""
    amplitudes = np.zeros(len(centre))
    amplitudes[0] = _SWAY_AMPLITUDE * session.safety.joints.units[0]
    if session.table:
        sway = straight_path(centre - amplitudes, centre + amplitudes)
        session.table.require_above(sway, "The sway", "Run `sim2real rig handeye` again, which chooses its pose.")
    session.move_to(centre)
    times = []
    angles = []
    thumbnails_by_time: dict[float, np.ndarray] = {}
    for elapsed in np.arange(0, _NUM_SWAYS * _SWAY_PERIOD, CONTROL_PERIOD):
        times.append(session.driver.now())
        angles.append(session.read_positions()[0])
        frame = session.latest_frame()
        # An earlier frame might show a moment before the first reading.
        earliest_frame_time = times[0] + _CANDIDATE_DELAYS[-1]
        if frame is not None and frame.time > earliest_frame_time and frame.time not in thumbnails_by_time:
            thumbnails_by_time[frame.time] = _flat_thumbnail(frame.rgb)
        session.command(centre + amplitudes * np.sin(2 * np.pi * elapsed / _SWAY_PERIOD))
    session.move_to(centre)

    frame_times = np.array(list(thumbnails_by_time))
    thumbnails = np.array(list(thumbnails_by_time.values()))
    return estimate_delay(np.array(times), np.array(angles), frame_times, thumbnails)


def _flat_thumbnail(rgb: np.ndarray) -> np.ndarray:
    thumbnail = cv2.resize(rgb, _THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA).astype(np.float32)
    return cv2.GaussianBlur(thumbnail, (0, 0), 1).ravel()


def estimate_delay(times: np.ndarray, angles: np.ndarray, frame_times: np.ndarray, images: np.ndarray) -> float:
    """Returns the seconds by which images (F, pixels) at `frame_times` (F,) lag a joint's `angles` at `times` (T,).

    The joint goes back and forth. At the right delay, the way out and the way back show the same image at the same
    angle. So each pixel is fitted as a polynomial of the delayed angle, and the delay with the least residual wins.
    """
    require(len(images) >= _MIN_FRAMES, f"The camera gave {len(images)} frames as the arm swayed. Check it.")
    normalized_angles = np.interp(angles, (angles.min(), angles.max()), (-1, 1))
    residuals = []
    for delay in _CANDIDATE_DELAYS:
        angles_shown = np.interp(frame_times - delay, times, normalized_angles)
        basis = np.polynomial.chebyshev.chebvander(angles_shown, _POLYNOMIAL_DEGREE)
        coefficients = np.linalg.pinv(basis) @ images
        residuals.append(np.square(images - basis @ coefficients).sum())

    best = int(np.argmin(residuals))
    is_clear = residuals[best] < _MAX_RESIDUAL_RATIO * max(residuals)
    is_inside_range = 0 < best < len(_CANDIDATE_DELAYS) - 1
    require(
        is_clear and is_inside_range,
        "The frames do not follow the arm's motion. Check that the camera sees the arm, and that nothing else moves.",
    )
    return round(float(_CANDIDATE_DELAYS[best]), 3)

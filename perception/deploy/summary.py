"""The text that `sim2real deploy` prints at its end."""

import statistics

from perception.deploy.drivers import SIMULATED_DRIVER
from perception.formats.outcomes import AttemptRecord, DeploymentRecord

_VERDICTS = {True: "succeeded", False: "failed", None: "ended"}
_LATENCY_TOLERANCE = 0.05  # Seconds beyond the longest delay in training, after which the user is warned.


def describe_deployment(record: DeploymentRecord) -> list[str]:
    folder = record["folder"]
    lines = []
    if record["simulated"]:
        lines.append("The arm was simulated.")
    lines += [f"Warning: {warning}" for warning in record.get("warnings", [])]

    if not record["moved"]:
        lines += _describe_timing(record)
        lines.append(f"That was a dry run. Look at {folder}/overlays, and then add --move.")
    elif record["attempts"]:
        lines += [_describe_attempt(number, attempt) for number, attempt in enumerate(record["attempts"], start=1)]
        lines += _describe_timing(record)
        lines.append(f"The photos, joint logs and outcomes are in {folder}.")
    else:
        if record["camera_delay_s"] is not None:
            lines.append(f"The camera's delay is {record['camera_delay_s'] * 1000:.0f} ms.")
        if record["signals"]:
            lines.append(f"Next: sim2real identify {folder}/logs --robot FILE")
    return lines


def _describe_attempt(number: int, attempt: AttemptRecord) -> str:
    text = f"Attempt {number} {_VERDICTS[attempt['succeeded']]}"
    if "miss_m" in attempt:
        text += f", {attempt['miss_m'] * 1000:.0f} mm from its goal"
    if attempt["gave_up"]:
        text += f". It was given up: {attempt['gave_up']}"
    return f"{text}."


def _describe_timing(record: DeploymentRecord) -> list[str]:
    attempts = record["attempts"]
    frames = sum(attempt["frames"] for attempt in attempts)
    tracked_frames = sum(attempt["tracked_frames"] for attempt in attempts)
    seconds = sum(attempt["seconds"] for attempt in attempts)
    late_steps = sum(attempt["late_steps"] for attempt in attempts)

    frame_rate = frames / max(seconds, 1e-9)
    lines = [f"The part was tracked in {tracked_frames} of {frames} frames, at {frame_rate:.0f} a second."]
    if record["driver"] != SIMULATED_DRIVER:  # Simulated time stands still while the computer works.
        lines += _describe_latency(record)
    if late_steps:
        lines.append(f"{late_steps} control steps were late. Close other programs, or use a smaller frame.")
    return lines


def _describe_latency(record: DeploymentRecord) -> list[str]:
    attempts = record["attempts"]
    medians = [attempt["median_latency_s"] for attempt in attempts if attempt["median_latency_s"] is not None]
    percentiles_95 = [attempt["latency_95_s"] for attempt in attempts if attempt["latency_95_s"] is not None]
    if not medians:
        return []

    camera_delay = record["camera_delay_s"]
    start = "a frame's arrival" if camera_delay is None else "the camera"
    typical = statistics.median(medians) + (camera_delay or 0)
    worst = max(percentiles_95) + (camera_delay or 0)
    lines = [f"From {start} to a command: {typical * 1000:.0f} ms, and 95% within {worst * 1000:.0f} ms."]
    if camera_delay is None:
        lines.append("The camera's own delay comes on top. Measure it with --camera-delay --move.")
    if typical > record["trained_latency_s"] + _LATENCY_TOLERANCE:
        lines.append(f"Training allowed {record['trained_latency_s'] * 1000:.0f} ms. Widen ranges.camera_delay.")
    return lines

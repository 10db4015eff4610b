"""A deployment's record, in plain words."""

import statistics
from typing import Any


def _attempt(number: int, attempt: dict[str, Any]) -> str:
    verdict = {True: "succeeded", False: "failed", None: "ended"}[attempt["succeeded"]]
    verdict += f", {attempt['miss_m'] * 1000:.0f} mm from its goal" if "miss_m" in attempt else ""
    verdict += f". It was given up: {attempt['gave_up']}" if attempt["gave_up"] else ""
    return f"Attempt {number} {verdict}."


def _timing(record: dict[str, Any]) -> list[str]:
    attempts, delay = record["attempts"], record["camera_delay_s"]
    frames, tracked, seconds, late = (
        sum(it[key] for it in attempts) for key in ("frames", "tracked_frames", "seconds", "late_steps")
    )
    lines = [f"The part was tracked in {tracked} of {frames} frames, at {frames / max(seconds, 1e-9):.0f} a second."]
    if timed := [it for it in attempts if it["median_latency_s"] is not None and record["driver"] != "sim"]:
        usual, worst = (
            statistics.median(it["median_latency_s"] for it in timed),
            max(it["latency_95_s"] for it in timed),
        )
        source = "a frame's arrival" if delay is None else "the camera"
        usual, worst = usual + (delay or 0), worst + (delay or 0)
        lines.append(f"From {source} to a command: {usual * 1000:.0f} ms, and 95% within {worst * 1000:.0f} ms.")
        if delay is None:
            lines.append("The camera's own delay comes on top. Measure it with --camera-delay --move.")
        if usual > record["trained_latency_s"] + 0.05:
            lines.append(f"Training allowed {record['trained_latency_s'] * 1000:.0f} ms. Widen ranges.camera_delay.")
    return lines + [f"{late} control steps were late. Close other programs, or use a smaller frame."] * bool(late)


def describe_deployment(record: dict[str, Any]) -> list[str]:
    folder, attempts = record["folder"], record["attempts"]
    lines = ["The arm was simulated."] * record["simulated"]
    if not record["moved"]:
        return [*lines, *_timing(record), f"That was a dry run. Look at {folder}/overlays, and then add --move."]
    if attempts:
        lines += [_attempt(number, it) for number, it in enumerate(attempts, 1)] + _timing(record)
        return [*lines, f"The photos, joint logs and outcomes are in {folder}."]
    if record["camera_delay_s"] is not None:
        lines.append(f"The camera's delay is {record['camera_delay_s'] * 1000:.0f} ms, and is in the calibration.")
    return lines + [f"Next: sim2real identify {folder}/logs --robot FILE"] * bool(record["signals"])

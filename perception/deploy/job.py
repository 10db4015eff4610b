"""`deploy`: checks what it can before the arm is touched, and records what then happens."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from perception.console import say
from perception.deploy.attempt import Attempt
from perception.deploy.drivers import assignments, open_driver
from perception.deploy.excitation import measure_camera_delay, play_signals, read_signals
from perception.deploy.session import Session
from perception.errors import UserError, require
from perception.formats.calibrations import Calibration, read_calibration, write_calibration
from perception.formats.cameras import camera_from_values, read_camera
from perception.formats.files import sha256, visible_entries, write_json
from perception.formats.model_metadata import PolicyMetadata
from perception.formats.models import open_model, own_encoder
from perception.formats.outcomes import FORMAT_VERSION, OUTCOMES
from perception.rig.folder import Rig
from perception.runtime.control.policy_runner import PolicyRunner
from perception.runtime.control.safety import Limits

_DRY_SECONDS = 10.0


@dataclass(frozen=True)
class Connection:
    """What every command that talks to an arm is told."""

    driver: str
    options: Sequence[str]
    source: str | None
    limits: Sequence[str]
    moves: bool

    def parsed_limits(self) -> Limits:
        values, known = assignments(self.limits, "--limit"), Limits.__dataclass_fields__
        for name in values:
            require(name in known, f"--limit {name} is unknown. Choose among {', '.join(known)}.")
        return Limits(**values)


def policy_file(run: Path) -> Path:
    path = run / "policy.onnx" if run.is_dir() else run
    require(path.is_file(), f"{path} does not exist. Give the folder of a run with a policy, or its policy.onnx.")
    return path


def _metadata(policy: Path) -> PolicyMetadata:
    metadata = open_model(policy, "policy")[1]
    if "home" not in metadata:  # The first files are all for the built-in arm's cell, which takes MuJoCo to lay out.
        from perception.evaluate.stored_policy import StoredPolicy

        workcell = StoredPolicy(policy).workcell
        metadata |= {"home": workcell.home.tolist(), "cell": workcell.to_stored()}
    return metadata


def _planned(metadata: PolicyMetadata, policy: Path, rig: Rig) -> Calibration:
    """The camera where training had it, for a dry run."""
    camera = (
        read_camera(rig.camera_file) if rig.camera_file.is_file() else camera_from_values(metadata["camera"], policy)
    )
    workcell = metadata["cell"]
    assert workcell
    say(f"There is no {rig.calibration_file}, so the part's place on the table will be wrong.")
    return Calibration(camera, np.array(workcell["mount_from_camera"]), workcell["config"]["mount"]["link"])


def _table_height(calibration: Calibration, metadata: PolicyMetadata) -> float:
    """Below the tool's home. It must be near the one that the policy was trained on."""
    assert metadata["cell"]
    trained = metadata["cell"]["config"]["table_height"]
    if calibration.table is None or calibration.tool is None:
        return trained
    x, y = calibration.tool.pose(np.array([metadata["home"]]))[0, :2, 3]
    height = float(-(calibration.table @ (x, y, 0, 1)) / calibration.table[2])
    if abs(height - trained) > 0.01:
        say(f"The table is at {height:.3f} m, and training's was at {trained:.3f}. Set cell.table_height.")
    return height


def _new_folder(out: Path | None, parent: Path) -> Path:
    if out:
        require(not out.is_file(), f"{out} is a file. Give a folder with --out.")
        require(not out.exists() or not visible_entries(out), f"{out} is not empty. Give a new folder with --out.")
        return out
    return next(it for number in itertools.count(1) if not (it := parent / f"deploy/{number:03d}").exists())


def _attempts(
    session: Session,
    runner: PolicyRunner,
    home: np.ndarray,
    count: int,
    seconds: float,
    out: Path,
    record: dict[str, Any],
) -> None:
    for number in range(1, count + 1):
        session.arrange("part")
        attempt = Attempt(session, runner, out, number)
        try:
            attempt.run(seconds)
            if session.moves:
                attempt.judge()
        finally:
            record["attempts"].append(attempt.record())
            write_json(out / OUTCOMES, record)
        if session.moves:
            attempt.put_back(home)


def deploy(
    run: Path,
    connection: Connection,
    rig: Rig,
    encoder: Path | None = None,
    attempts: int = 1,
    seconds: float | None = None,
    signals: Path | None = None,
    delay: bool = False,
    out: Path | None = None,
) -> dict[str, Any]:
    """With `signals` or `delay`, those motions take the policy's place. Returns what outcomes.json holds."""
    policy, limits, moves, calibrated = (
        policy_file(run),
        connection.parsed_limits(),
        connection.moves,
        rig.calibration_file,
    )
    metadata, out = _metadata(policy), _new_folder(out, policy.parent)
    require(
        calibrated.is_file() or not moves,
        f"{calibrated} is missing, and the arm does not move without it. Run `sim2real rig handeye`, or give --rig.",
    )
    require(moves or not (signals or delay), "--signals and --camera-delay move the arm. Add --move.")
    require(seconds is None or 0 < seconds <= 3000, f"--seconds is {seconds}. It must be above 0, and at most 3000.")
    calibration = read_calibration(calibrated) if calibrated.is_file() else _planned(metadata, policy, rig)
    require(
        not (moves and calibration.quality.get("simulated") and connection.driver != "sim"),
        f"{calibrated} is of the simulated arm. Run `sim2real rig handeye` on this one.",
    )
    runner = PolicyRunner(encoder or own_encoder(policy, metadata), policy, calibration, limits)
    played, home = signals and read_signals(signals, runner.guard.joints), np.array(metadata["home"])
    table, driver = _table_height(calibration, metadata), open_driver(connection.driver, connection.options, policy)
    record: dict[str, Any] = {"format_version": FORMAT_VERSION, "folder": str(out), "attempts": []}
    record |= {"task": metadata["task"], "policy_sha256": sha256(policy)}
    record |= {"driver": connection.driver, "simulated": driver.simulated, "moved": moves, "stopped": None}
    record |= {"camera_delay_s": calibration.camera_delay, "signals": [it.name for it in played or []]}
    record["trained_latency_s"] = (metadata["ranges"] or {}).get("camera_delay", [0, 0])[1]
    with Session(driver, runner.guard, moves, calibration.tool, table) as session:
        rest = session.positions()
        if delay or not signals:
            session.open_camera(connection.source, calibration.camera)
            runner.see(session.fresh_frame())  # A wrong frame is refused now, and a GPU builds its kernels.
        write_json(out / OUTCOMES, record)
        try:
            if moves:
                session.glide(home)
            if delay:
                in_view = calibration.quality.get("first_view", [])  # At home, the camera may not see the arm.
                measured = measure_camera_delay(session, np.concatenate([in_view, home[len(in_view) :]]))
                session.glide(home)
                record["camera_delay_s"] = measured
                write_calibration(calibrated, replace(calibration, camera_delay=measured))
            if played:
                play_signals(session, played, home, out / "logs")
            if not (signals or delay):
                usual = metadata["task_config"]["seconds"] if moves else _DRY_SECONDS
                _attempts(session, runner, home, attempts if moves else 1, seconds or usual, out, record)
            if moves:
                session.glide(rest)
        except BaseException as error:
            session.stop()
            record["stopped"] = str(error) if isinstance(error, UserError) else type(error).__name__
            raise
        finally:
            write_json(out / OUTCOMES, record)
    return record

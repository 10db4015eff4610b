"""One joint log, in the dialects that loggers and spreadsheets write."""

import numpy as np
import pytest

from perception.errors import UserError
from perception.formats.joint_logs import read_joint_log, read_joint_logs, write_joint_log

TIME = np.arange(30) * 0.02
COMMAND = np.sin(TIME)
POSITION = 0.5 * np.sin(TIME) - 0.1


def csv_text(header="time,command,position", columns=(TIME, COMMAND, POSITION)):
    rows = [",".join(f"{value:.6f}" for value in row) for row in np.transpose(columns)]
    return "\n".join([header, *rows]) + "\n"


def read_text_as_log(text, folder):
    path = folder / "log.csv"
    path.write_bytes(text.encode())
    return read_joint_log(path)


PLAIN = csv_text()
DIALECTS = {
    "plain": PLAIN,
    "windows": "\ufeff" + PLAIN.replace("\n", "\r\n"),
    "decimal commas": PLAIN.replace(",", ";").replace(".", ","),
    "tabs": PLAIN.replace(",", "\t"),
    "title and empty rows": "Bench run 3\n\n" + PLAIN.replace("\n", "\n,,\n"),
    "reordered, with unix time": csv_text("Position, TIME, Command", (POSITION, TIME + 1.7e9, COMMAND)),
    "units": csv_text("time (ms),command_deg,position [deg]", (TIME * 1000, np.degrees(COMMAND), np.degrees(POSITION))),
    "another column": csv_text("time,command,position,position_error", (TIME, COMMAND, POSITION, TIME)),
    "half a last row": PLAIN + "0.6,0.5",
    "a missing position": PLAIN.replace(f",{POSITION[7]:.6f}", ","),
    "an empty column": PLAIN.replace("\n", ",\n").replace("position,", "position,enabled"),
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_each_dialect_gives_the_same_log(dialect, tmp_path):
    log = read_text_as_log(DIALECTS[dialect], tmp_path)

    assert log.joints == ["joint"]
    assert log.time == pytest.approx(TIME, abs=1e-4)
    assert log.command[:, 0] == pytest.approx(COMMAND, abs=1e-4)
    assert log.position[:, 0] == pytest.approx(POSITION, abs=1e-4)
    assert log.enabled.all()


DOUBTFUL_LOGS = {  # By the message that each should get.
    "no header row": csv_text("t,u,q"),
    "no position": csv_text("time,command,speed"),
    r"time \(ms\)": csv_text(columns=(TIME * 1000, COMMAND, POSITION)),
    r"command \(deg\)": csv_text(columns=(TIME, np.degrees(COMMAND), POSITION)),
    "unknown unit": csv_text("time,command (ticks),position"),
    "goes back at line 27": csv_text(columns=(TIME % 0.5, COMMAND, POSITION)),
    "line 4 has 'oops'": PLAIN.replace("0.040000", "oops"),
    "line 4 has 4 values": PLAIN.replace("0.040000", "0,04"),
    "Record at least": PLAIN[:100],
}


@pytest.mark.parametrize("message", DOUBTFUL_LOGS)
def test_a_doubtful_log_is_refused(message, tmp_path):
    with pytest.raises(UserError, match=message):
        read_text_as_log(DOUBTFUL_LOGS[message], tmp_path)


def test_an_arms_columns_are_matched_to_its_joints_by_name(tmp_path, rng):
    command = rng.uniform(-1, 1, (30, 2))
    position = rng.uniform(-1, 1, (30, 2))
    write_joint_log(tmp_path / "arm.csv", ["wrist_roll", "elbow"], TIME, command=command, position=position)

    (log,) = read_joint_logs(tmp_path)

    assert log.joints == ["elbow", "wrist_roll"]
    assert log.command == pytest.approx(command[:, ::-1], abs=1e-6)
    assert log.position == pytest.approx(position[:, ::-1], abs=1e-6)


def test_the_logs_in_a_folder_must_have_the_same_joints(tmp_path):
    write_joint_log(tmp_path / "arm.csv", ["elbow"], TIME, command=COMMAND[:, None], position=POSITION[:, None])
    (tmp_path / "servo.csv").write_text(PLAIN)
    with pytest.raises(UserError, match="other joints"):
        read_joint_logs(tmp_path)


def pick(rng, options):
    return options[rng.integers(len(options))]


def text_in_random_dialect(rng, time, command, position):
    delimiter, decimal_mark = pick(rng, [(",", "."), (";", "."), (";", ","), ("\t", "."), ("\t", ",")])
    time_unit, time_scale = pick(rng, [("", 1), (" (ms)", 1e3)])
    angle_unit, angle_scale = pick(rng, [("", 1), ("_deg", 180 / np.pi)])

    def column(name, unit, values):
        title = pick(rng, [name, name.upper(), name.title()]) + unit
        return [title, *(f"{value:.9g}".replace(".", decimal_mark) for value in values)]

    columns = [
        column("time", time_unit, time * time_scale),
        column("command", angle_unit, command * angle_scale),
        column("position", angle_unit, position * angle_scale),
    ]
    lines = [delimiter.join(row) for row in rng.permutation(columns).T]
    empty_row = delimiter * 2
    lines.insert(rng.integers(len(lines)), empty_row)
    preamble = pick(rng, ["", "\ufeff", "A title\n"])
    newline = pick(rng, ["\n", "\r\n"])
    return preamble + newline.join(lines)


def test_any_mixture_of_dialects_gives_the_same_log(tmp_path, rng):
    for _ in range(60):
        time = np.cumsum(rng.uniform(0.005, 0.02, 25))
        command = rng.uniform(-3, 3, 25)
        position = rng.uniform(-3, 3, 25)

        log = read_text_as_log(text_in_random_dialect(rng, time, command, position), tmp_path)

        assert log.time == pytest.approx(time - time[0], abs=1e-7)
        assert log.command[:, 0] == pytest.approx(command, abs=1e-7)
        assert log.position[:, 0] == pytest.approx(position, abs=1e-7)

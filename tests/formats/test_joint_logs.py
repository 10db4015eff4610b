import numpy as np
import pytest

from perception.errors import UserError
from perception.formats.joint_logs import read_joint_log, read_joint_logs, write_joint_log

TIME = np.arange(30) * 0.02
COMMAND, POSITION = np.sin(TIME), 0.5 * np.sin(TIME) - 0.1


def table(header="time,command,position", columns=(TIME, COMMAND, POSITION)):
    return "\n".join([header, *(",".join(f"{it:.6f}" for it in row) for row in np.transpose(columns))]) + "\n"


def read(text, folder):
    (folder / "log.csv").write_bytes(text.encode())
    return read_joint_log(folder / "log.csv")


@pytest.mark.parametrize(
    "text",
    [
        table(),
        "\ufeff" + table().replace("\n", "\r\n"),
        table().replace(",", ";").replace(".", ","),
        table().replace(",", "\t"),
        "Bench run 3\n\n" + table().replace("\n", "\n,,\n"),
        table("Position, TIME, Command", (POSITION, TIME + 1.7e9, COMMAND)),
        table("time (ms),command_deg,position [deg]", (TIME * 1000, np.degrees(COMMAND), np.degrees(POSITION))),
        table("time,command,position,position_error", (TIME, COMMAND, POSITION, TIME)),
        table() + "0.6,0.5",
        table().replace(f",{POSITION[7]:.6f}", ","),
        table("time,command,position,enabled", (TIME, COMMAND, POSITION, TIME * np.nan)).replace("nan", ""),
    ],
    ids=range(11),
)
def test_a_log_reads_alike_however_it_was_saved(text, tmp_path):
    log = read(text, tmp_path)
    assert (
        pytest.approx(np.array([TIME, COMMAND, POSITION]), abs=1e-4)
        == np.column_stack([log.time, log.command, log.position]).T
    )
    assert log.enabled.all()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (table("t,u,q"), "no header row"),
        (table("time,command,speed"), "no position"),
        (table(columns=(TIME * 1000, COMMAND, POSITION)), r"time \(ms\)"),
        (table(columns=(TIME, np.degrees(COMMAND), POSITION)), r"command \(deg\)"),
        (table("time,command (ticks),position"), "unknown unit"),
        (table(columns=(TIME % 0.5, COMMAND, POSITION)), "goes back at line 27"),
        (table().replace("0.040000", "oops"), "line 4 has 'oops'"),
        (table().replace("0.040000", "0,04"), "line 4 has 4 values"),
        (table()[:100], "Record at least"),
    ],
    ids=range(9),
)
def test_a_doubtful_log_is_refused(text, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read(text, tmp_path)


def test_an_arms_columns_are_bound_by_name(tmp_path, rng):
    command, position = rng.uniform(-1, 1, (2, 30, 2))
    write_joint_log(tmp_path / "a.csv", ["wrist_roll", "elbow"], TIME, command=command, position=position)
    (log,) = read_joint_logs(tmp_path)
    assert log.joints == ["elbow", "wrist_roll"]
    assert np.array([log.command, log.position]) == pytest.approx(np.array([command, position])[..., ::-1], abs=1e-6)
    read(table(), tmp_path)
    with pytest.raises(UserError, match="other joints"):
        read_joint_logs(tmp_path)


def test_any_mixture_of_dialects_reads_alike(tmp_path, rng):
    for _ in range(60):
        delimiter, point = [",.", ";.", ";,", "\t.", "\t,"][rng.integers(5)]
        seconds, angle = [("", 1), (" (ms)", 1e3)][rng.integers(2)], [("", 1), ("_deg", 180 / np.pi)][rng.integers(2)]
        values = np.array([np.cumsum(rng.uniform(0.005, 0.02, 25)), *rng.uniform(-3, 3, (2, 25))])
        columns = [
            [
                str(rng.choice([name, name.upper(), name.title()])) + unit,
                *(f"{it:.9g}".replace(".", point) for it in row),
            ]
            for name, (unit, scale), own in zip(
                ("time", "command", "position"), (seconds, angle, angle), values, strict=True
            )
            for row in [own * scale]
        ]
        lines = [delimiter.join(row) for row in rng.permutation(columns).T]
        lines.insert(rng.integers(len(lines)), delimiter * 2)
        text = str(rng.choice(["", "\ufeff", "A title\n"])) + str(rng.choice(["\n", "\r\n"])).join(lines)
        log = read(text, tmp_path)
        found = np.column_stack([log.time + values[0, 0], log.command, log.position]).T
        assert found == pytest.approx(values, abs=1e-7)

from perception.report.text import describe_sweep, servo_table


def test_the_sweep_lists_failures_under_the_current_parameter_names():
    parameters = {
        "gain": {"breaks_below": 0.1, "breaks_above": None},
        "damping": {"breaks_below": None, "breaks_above": None},
        "push": {"breaks_below": None, "breaks_above": 1.5},
    }

    summary, *failures = describe_sweep({"success_percent": 95.0, "parameters": parameters})

    assert "95%" in summary
    assert failures == ["  kp down to 0.1", "  push up to 1.5"]


def test_the_servo_table_shows_the_current_parameter_names():
    fitted = {"value": 17.84, "interval_95": [16.0, 19.5]}
    result = {"joints": {"elbow": {"gain": fitted, "speed_gain": fitted, "damping": fitted}}}

    _header, *rows = servo_table(result)

    assert rows[0] == ["elbow", "kp", "17.84", "16 to 19.5"]
    assert [row[1] for row in rows] == ["kp", "kd", "damping"]

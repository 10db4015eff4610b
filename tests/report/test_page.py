import json
import os
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest

from perception.formats.configs import read_yaml, write_yaml
from perception.formats.files import read_json, write_json

AWKWARD = "<img src=x onerror=alert(1)> é & {{ 7 * 7 }}"


class Page(HTMLParser):
    def __init__(self, run):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed((run / "report.html").read_text())
        self.pictures = [values["alt"] for tag, values in self.tags if tag == "img"]

    def handle_starttag(self, tag, values):
        self.tags.append((tag, dict(values)))

    def handle_data(self, text):
        self.text += text


@pytest.fixture
def copy(run, tmp_path):
    return shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("*.spare", "last.ckpt"))


def test_the_demos_report_is_one_file_with_every_section(run):
    page, photos = Page(run), read_json(run / "metrics.json")["photos"]
    assert all(values[key].startswith("data:") for _, values in page.tags for key in ("src", "href") if key in values)
    assert page.text.index("What to do next") < page.text.index("simulated stand-in")
    assert "Simulation against" not in page.text
    for picture in ("The estimated pose", "One episode", "Success against each parameter", "Training curves"):
        assert picture in page.pictures
    confidences = [it["confidence"] or 0 for it in photos["poses"]]
    assert confidences == sorted(confidences)
    assert {"A map of the encoder's features", "A crop and its nearest render"} <= set(page.pictures)
    chosen = next(it for it in read_json(run / "encoder/choice.json")["candidates"] if it["chosen"])
    assert ("Before adaptation" in page.text) != chosen["source_only"]


def test_the_first_releases_run_gains_the_new_sections_and_names_stay_text(copy, sim2real):
    metrics, photos = read_json(copy / "metrics.json"), copy / "mine"
    metrics["photos"] = {
        key: metrics["photos"][key] for key in ("source", "count", "found", "median_confidence", "gap")
    }
    del metrics["policy_training"]["earlier_success"], metrics["stand_in_scene"]
    write_json(copy / "metrics.json", metrics)
    config = read_yaml(copy / "config.yaml") | {"real": str(photos), "camera": str(copy / "stand_in/camera.json")}
    config["fit"]["model"] = {"methods": [{"class_path": "no_such_module.Method"}]}  # Reporting must import nothing.
    write_yaml(copy / "config.yaml", config | {"minutes": 1})
    (copy / "pictures/pose_0.jpg").rename(copy / "pictures/least_confident.jpg")
    sim2real("report", copy)
    assert "The least confident poses" in Page(copy).pictures  # The photos are gone, and the old picture stays.
    (copy / "stand_in/unlabelled").rename(photos)
    (photos / "000000.jpg").rename(photos / f"{AWKWARD}.jpg")
    (photos / "000001.jpg").rename(photos / os.fsdecode(b"latin \xe9.jpg"))
    scene = (copy / "stand_in/test").rename(copy / "labelled")
    assert "On the labelled scene" in sim2real("report", copy, "--scene", scene)
    page, metrics = Page(copy), read_json(copy / "metrics.json")
    assert AWKWARD in page.text
    assert not any("onerror" in values for _, values in page.tags)
    row = metrics["transfer"]["results"]["mspd_recall"]
    assert (row["sim"], row["real"]) == tuple(metrics[it]["mspd_recall"] for it in ("stand_in_scene", "labelled_scene"))


def test_attempts_are_set_against_their_twins(copy, true_rig, sim2real, mistake):
    sim2real("deploy", copy, "--driver", "sim", "--option", "error=0", "--rig", true_rig, "--move", "--attempts", 2)
    assert "Deployed on the simulated arm" in sim2real("report", copy)
    near = read_json(copy / "metrics.json")["deployment"]
    assert "Simulation against the simulated arm" in Page(copy).text
    assert "The tool's paths" in Page(copy).pictures
    record = read_json(copy / "deploy/001/outcomes.json")
    for attempt in record["attempts"]:
        attempt["tool_path"] = np.add(attempt["tool_path"], (0, 0, 0.2)).tolist()
        del attempt["first_base_from_part"]
    write_json(copy / "deploy/002/outcomes.json", record | {"simulated": False})
    write_json(copy / "deploy/003/outcomes.json", record | {"simulated": False, "policy_sha256": "another"})
    assert "003/outcomes.json is of another policy" in sim2real("report", copy)
    far = read_json(copy / "metrics.json")["deployment"]
    assert (near["attempts"], far["attempts"], far["simulated"]) == (2, 2, False)
    assert near["ndtw"] > 5 * far["ndtw"]
    record["attempts"][0]["succeeded"] = "yes"
    (copy / "deploy/002/outcomes.json").write_text(json.dumps(record))
    assert "succeeded is 'yes'" in mistake("report", copy)
    assert "does not exist" in mistake("report", copy, "--deployment", copy / "policy")
    assert "holds no run" in mistake("report", copy / "policy")


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_chromium_shows_it_with_no_error_and_no_request(run, tmp_path):
    def console(page):
        flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
        flags += " --disable-component-update --disable-sync --enable-logging=stderr --dump-dom"
        flags += " --no-sandbox" * (os.geteuid() == 0)
        command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path / page.stem}", page.as_uri()]
        command.append("--host-resolver-rules=MAP * ~NOTFOUND")  # The browser itself calls home otherwise.
        shown = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
        assert "What to do next" in shown.stdout
        return [line for line in shown.stderr.splitlines() if ":CONSOLE" in line]

    # The page's own policy forbids every request, so any that it tried would be an error in the console.
    assert console(run / "report.html") == []
    (tmp_path / "control.html").write_text((run / "report.html").read_text() + '<img src="beside.png">')
    assert console(tmp_path / "control.html")

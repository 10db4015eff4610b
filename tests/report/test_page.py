import os
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest

from perception.cli import main
from perception.evaluate.episodes import score_policy
from perception.evaluate.sweep import plot_sweep
from perception.formats.configs import read_yaml, write_yaml
from perception.formats.files import read_json, write_json
from perception.formats.images import write_figure
from perception.report.page import write_report
from perception.report.schema import read_metrics

NAME_WITH_MARKUP = "<img src=x onerror=alert(1)> é & {{ 7 * 7 }}"


class Page(HTMLParser):
    """A run's report.html: its text, each tag's attributes, and each picture's alternative text."""

    def __init__(self, run):
        super().__init__()
        self.text = ""
        self.attributes = []
        self.pictures = []
        self.feed((run / "report.html").read_text())

    def handle_starttag(self, tag, attrs):
        attributes = dict(attrs)
        self.attributes.append(attributes)
        if tag == "img":
            self.pictures.append(attributes["alt"])

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def reported_run(run, tmp_path_factory):
    """The demo with its pictures and report.html. Tests must leave it as it is."""
    folder = tmp_path_factory.mktemp("reported") / "run"
    shutil.copytree(run, folder, ignore=shutil.ignore_patterns("*.spare", "last.ckpt"))
    metrics = read_metrics(folder / "metrics.json")
    score_policy(folder / "policy.onnx", None, episodes=2, overlays=folder / "pictures/episodes", pictures=1)
    write_figure(folder / "pictures/sweep.png", plot_sweep(metrics["sweep"]))

    # The stored run lacks its source-only checkpoint, and any weights will do in its place.
    source_only_step = metrics["training"]["candidates"][0]["step"]
    shutil.copy(folder / "encoder/best.ckpt", folder / f"encoder/candidates/step-{source_only_step:09d}.ckpt")
    # Without this key, `report` evaluates the photos again, which draws their pictures.
    del metrics["photos"]["poses"]
    write_json(folder / "metrics.json", metrics)
    main(["report", str(folder)])
    return folder


@pytest.fixture
def run_copy(reported_run, tmp_path):
    return shutil.copytree(reported_run, tmp_path / "run")


def test_the_report_is_one_file_with_every_section(reported_run):
    page = Page(reported_run)

    links = [attributes[key] for attributes in page.attributes for key in ("src", "href") if key in attributes]
    assert all(link.startswith("data:") for link in links)
    assert page.text.index("What to do next") < page.text.index("held-out simulated camera")
    assert "Before adaptation" in page.text
    assert "Simulation against" not in page.text
    assert set(page.pictures) >= {
        "The estimated pose",
        "A map of the encoder's features",
        "A crop and its nearest render",
        "One episode",
        "Success against each parameter",
        "Training curves",
    }


def test_the_least_confident_poses_come_first(reported_run):
    poses = read_metrics(reported_run / "metrics.json")["photos"]["poses"]
    confidences = [pose["confidence"] or 0 for pose in poses]
    assert confidences == sorted(confidences)

    text = Page(reported_run).text
    positions_on_page = [text.index(pose["name"]) for pose in poses]
    assert positions_on_page == sorted(positions_on_page)


def test_an_encoder_without_a_source_only_control_has_no_comparison(run_copy):
    metrics = read_metrics(run_copy / "metrics.json")
    del metrics["photos"]["adaptation"]["before"]

    write_report(run_copy, metrics)

    text = Page(run_copy).text
    assert "Before adaptation" not in text
    assert "There is no source-only control" in text


def make_it_a_first_release_run(run, photos):
    """Removes what the first release did not store, and makes `photos` the run's real photos."""
    metrics = read_json(run / "metrics.json")
    first_release_keys = ("source", "count", "found", "median_confidence", "gap")
    metrics["photos"] = {key: metrics["photos"][key] for key in first_release_keys}
    del metrics["policy_training"]["earlier_success"]
    del metrics["stand_in_scene"]
    write_json(run / "metrics.json", metrics)
    (run / "pictures/pose_0.jpg").rename(run / "pictures/least_confident.jpg")

    config = read_yaml(run / "config.yaml")
    config |= {"real": str(photos), "camera": str(run / "stand_in/camera.json"), "minutes": 1}
    # Reporting must not import the classes that a config names.
    config["fit"]["model"] = {"methods": [{"class_path": "no_such_module.Method"}]}
    write_yaml(run / "config.yaml", config)


def test_a_first_release_run_whose_photos_are_gone_keeps_its_pictures(run_copy, sim2real):
    make_it_a_first_release_run(run_copy, photos=run_copy / "gone")
    sim2real("report", run_copy)
    assert "The least confident poses" in Page(run_copy).pictures


@pytest.mark.e2e
def test_a_first_release_run_gains_the_new_sections_and_file_names_stay_text(run_copy, sim2real):
    photos = (run_copy / "stand_in/unlabelled").rename(run_copy / "mine")
    make_it_a_first_release_run(run_copy, photos)
    (photos / "000000.jpg").rename(photos / f"{NAME_WITH_MARKUP}.jpg")
    (photos / "000001.jpg").rename(photos / os.fsdecode(b"latin \xe9.jpg"))
    scene = (run_copy / "stand_in/test").rename(run_copy / "labelled")

    assert "On the labelled scene" in sim2real("report", run_copy, "--scene", scene)

    page = Page(run_copy)
    assert NAME_WITH_MARKUP in page.text
    assert not any("onerror" in attributes for attributes in page.attributes)
    metrics = read_metrics(run_copy / "metrics.json")
    compared = metrics["transfer"]["results"]["mspd_recall"]
    assert compared["sim"] == metrics["stand_in_scene"]["mspd_recall"]
    assert compared["real"] == metrics["labelled_scene"]["mspd_recall"]


@pytest.mark.e2e
def test_attempts_are_compared_with_paired_rollouts(run_copy, true_rig, sim2real):
    sim2real("deploy", run_copy, "--driver", "sim", "--option", "error=0", "--rig", true_rig, "--move", "--attempts", 2)

    assert "Deployed on the simulated arm" in sim2real("report", run_copy)
    page = Page(run_copy)
    assert "Simulation against the simulated arm" in page.text
    assert "The tool's paths" in page.pictures
    simulated_arm = read_metrics(run_copy / "metrics.json")["deployment"]
    assert simulated_arm["attempts"] == 2

    # The same attempts again, as if from a real arm whose tool is 20 cm too high, and in the earliest file format.
    record = read_json(run_copy / "deploy/001/outcomes.json") | {"simulated": False}
    for attempt in record["attempts"]:
        attempt["tool_path"] = np.add(attempt["tool_path"], (0, 0, 0.2)).tolist()
        del attempt["first_base_from_part"]
    write_json(run_copy / "deploy/002/outcomes.json", record)
    write_json(run_copy / "deploy/003/outcomes.json", record | {"policy_sha256": "another"})

    assert "003/outcomes.json is of another policy" in sim2real("report", run_copy)
    real_arm = read_metrics(run_copy / "metrics.json")["deployment"]
    assert real_arm["attempts"] == 2
    assert not real_arm["simulated"]
    assert simulated_arm["ndtw"] > 5 * real_arm["ndtw"]


def test_wrong_folders_and_damaged_outcomes_are_refused(run_copy, released, mistake):
    record = read_json(released / "deploy/outcomes.json")
    record["attempts"][0]["succeeded"] = "yes"
    write_json(run_copy / "deploy/001/outcomes.json", record)

    assert "succeeded is 'yes'" in mistake("report", run_copy)
    assert "does not exist" in mistake("report", run_copy, "--deployment", run_copy / "policy")
    assert "holds no run" in mistake("report", run_copy / "policy")


def chromium_console_lines(page, profile_folder):
    """Loads a page in headless Chromium, and returns what it wrote to its console."""
    command = [
        "chromium",
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--host-resolver-rules=MAP * ~NOTFOUND",  # The browser itself makes requests otherwise.
        "--enable-logging=stderr",
        "--dump-dom",
        f"--user-data-dir={profile_folder}",
    ]
    if os.geteuid() == 0:
        command.append("--no-sandbox")
    result = subprocess.run([*command, page.as_uri()], capture_output=True, text=True, timeout=120, check=True)
    assert "What to do next" in result.stdout
    return [line for line in result.stderr.splitlines() if ":CONSOLE" in line]


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_chromium_shows_the_report_with_no_error_and_no_request(reported_run, tmp_path):
    # The page's content security policy forbids every request, so any that it made would be an error in the console.
    report = reported_run / "report.html"
    assert chromium_console_lines(report, tmp_path / "report_profile") == []

    page_with_a_request = tmp_path / "control.html"
    page_with_a_request.write_text(report.read_text() + '<img src="beside.png">')
    assert chromium_console_lines(page_with_a_request, tmp_path / "control_profile") != []

"""Writes report.html, which is one file with its pictures inside."""

import base64
import io
import shlex
from functools import partial
from pathlib import Path

from jinja2 import Environment

from perception.console import clock
from perception.evaluate.gap_conclusion import conclude
from perception.formats.files import write_bytes
from perception.report.plots import training_curves
from perception.report.schema import REAL_CAMERA, RunMetrics, is_pixel_run
from perception.report.text import adaptation_table, describe_run, describe_sweep, gap_table, state_table
from perception.report.transfer import WEIGHTS, results_table
from perception.report.verdict import Verdict, judge

_TEMPLATE = Path(__file__).with_name("page.html.jinja")
_MEDIA_TYPES = {".jpg": "image/jpeg", ".png": "image/png"}
_STAGE_TITLES = {
    "photos": "unlabelled evaluation",
    "stand_in_scene": "evaluation on the held-out simulated camera",
    "held_out_frames": "evaluation on the held-out simulated camera",
    "policy": "policy evaluation",
    "sweep": "robustness sweep",
}
"""For the stages whose stored names do not explain themselves."""


def verdict_on(run: Path, metrics: RunMetrics) -> Verdict:
    """The verdict on a finished run, with the run's folder written into the commands that it suggests."""
    return judge(metrics, shlex.quote(str(run)))


def write_report(run: Path, metrics: RunMetrics) -> None:
    """Writes report.html into a finished run's folder. Pictures that the folder lacks are left out."""
    photos = metrics["photos"]
    encoder_gap = photos["gap"].get("encoder.onnx")
    episode_files = sorted(run.glob("pictures/episodes/*.jpg"))
    environment = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string(_TEMPLATE.read_text(encoding="utf-8"))
    page = template.render(
        name=run.resolve().name,
        metrics=metrics,
        has_real_photos=photos["source"] == REAL_CAMERA,
        is_pixel_run=is_pixel_run(metrics),
        state_table=_state_table(metrics),
        gap_conclusion=conclude(encoder_gap) if encoder_gap else None,
        verdict=verdict_on(run, metrics),
        summary=describe_run(metrics),
        picture=partial(_read_picture, run),
        episode_pictures=[_read_picture(run, path.name, "pictures/episodes") for path in episode_files],
        training_curves=_training_curves_picture(run, metrics),
        adaptation_table=adaptation_table(photos["adaptation"]) if "adaptation" in photos else None,
        gap_tables={network: gap_table(gap) for network, gap in photos["gap"].items()},
        sweep_lines=describe_sweep(metrics["sweep"]) if "sweep" in metrics else [],
        transfer_table=results_table(metrics["transfer"]) if "transfer" in metrics else None,
        transfer_weights=WEIGHTS,
        stage_times=_stage_times(metrics),
    )
    # The page names the user's files, whose names need not be valid Unicode.
    write_bytes(run / "report.html", page.encode(errors="replace"))


def _data_url(content: bytes, suffix: str) -> str:
    return f"data:{_MEDIA_TYPES[suffix]};base64,{base64.b64encode(content).decode()}"


def _read_picture(run: Path, name: str, folder: str = "pictures") -> str | None:
    """A picture in one of the run's folders as a data URL, or None if there is no such picture."""
    # The name may come from metrics.json, and must not lead out of the folder.
    path = run / folder / Path(name).name
    if path.suffix not in _MEDIA_TYPES or not path.is_file():
        return None
    return _data_url(path.read_bytes(), path.suffix)


def _training_curves_picture(run: Path, metrics: RunMetrics) -> str:
    png = io.BytesIO()
    training_curves(run, metrics).savefig(png, format="png", dpi=110)
    return _data_url(png.getvalue(), ".png")


def _state_table(metrics: RunMetrics) -> list[list[str]] | None:
    """A visuomotor encoder's errors on each set of labelled images that it was scored on."""
    scores = {}
    if "labelled_frames" in metrics:
        scores["Labelled photos"] = metrics["labelled_frames"]
    if "held_out_frames" in metrics:
        scores["Held-out simulated camera"] = metrics["held_out_frames"]
    return state_table(scores) if scores else None


def _stage_times(metrics: RunMetrics) -> list[list[str]]:
    rows = [["Stage", "Minutes and seconds"]]
    for stage, seconds in metrics["seconds"].items():
        title = _STAGE_TITLES.get(stage, stage.replace("_", " "))
        rows.append([title, clock(seconds)])
    return rows

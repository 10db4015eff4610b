"""report.html: one file, with its pictures inside."""

import base64
import io
from pathlib import Path
from typing import Any

from jinja2 import Environment
from matplotlib.figure import Figure
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from perception.console import clock
from perception.evaluate.summary import describe_run, gap_table
from perception.formats.files import write_bytes

_TEMPLATE = Path(__file__).with_name("report.html.jinja")


def _inline(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _losses(folder: Path) -> dict[str, dict[int, float]]:
    """Each loss by step, across the logs of every resumption."""
    curves: dict[str, dict[int, float]] = {}
    for log in sorted(folder.rglob("events.out.tfevents.*"), key=lambda path: path.stat().st_mtime):
        events = EventAccumulator(str(log), {"scalars": 0, "images": 1}).Reload()
        for tag in events.Tags()["scalars"]:
            if tag.startswith("loss/") and tag != "loss/total":
                curves.setdefault(tag[5:], {}).update({event.step: event.value for event in events.Scalars(tag)})
    return curves


def _curves(run: Path, metrics: dict[str, Any]) -> str:
    success = metrics.get("policy_training", {}).get("success_percent")
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    axes = figure.add_subplot(1, 2 if success else 1, 1)
    for name, curve in _losses(run / "encoder").items():
        axes.plot(*zip(*sorted(curve.items()), strict=True), label=name, linewidth=0.8)
    axes.set(title="Encoder losses", xlabel="step", ylim=(0, None))
    if axes.lines:
        axes.legend(frameon=False)
    if success:
        axes = figure.add_subplot(1, 2, 2)
        axes.plot(range(1, len(success) + 1), success, linewidth=0.8)
        axes.set(title="Policy success while exploring, on measured errors (%)", xlabel="iteration", ylim=(0, 101))
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=110)
    return _inline(picture.getvalue(), "png")


def write_report(run: Path, metrics: dict[str, Any]) -> None:
    def pictures(folder: str) -> dict[str, str]:
        return {path.stem: _inline(path.read_bytes(), "jpeg") for path in sorted((run / folder).glob("*.jpg"))}

    page = (
        Environment(autoescape=True)
        .from_string(_TEMPLATE.read_text(encoding="utf-8"))
        .render(
            name=run.resolve().name,
            metrics=metrics,
            summary=describe_run(metrics),
            pictures=pictures("pictures"),
            episodes=pictures("pictures/episodes"),
            gaps={name: gap_table(gap) for name, gap in metrics["photos"]["gap"].items()},
            curves=_curves(run, metrics),
            times={name.replace("_", " "): clock(seconds) for name, seconds in metrics["seconds"].items()},
        )
    )
    write_bytes(run / "report.html", page.encode())

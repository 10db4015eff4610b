"""report.html: one file, with its pictures inside."""

import base64
import io
import shlex
from pathlib import Path
from typing import Any

from jinja2 import Environment

from perception.console import clock
from perception.formats.files import write_bytes
from perception.report.plots import training_curves
from perception.report.text import adaptation_table, breaking_points, describe_run, gap_table
from perception.report.transfer import WEIGHTS, results_table
from perception.report.verdict import Verdict, judge

_TEMPLATE = Path(__file__).with_name("page.html.jinja")
_KINDS = {".jpg": "jpeg", ".png": "png"}


def _inline(content: bytes, suffix: str) -> str:
    return f"data:image/{_KINDS[suffix]};base64,{base64.b64encode(content).decode()}"


def verdict_on(run: Path, metrics: dict[str, Any]) -> Verdict:
    return judge(metrics, shlex.quote(str(run)))


def write_report(run: Path, metrics: dict[str, Any]) -> None:
    def picture(name: str, folder: str = "pictures") -> str | None:
        path = run / folder / Path(name).name
        return _inline(path.read_bytes(), path.suffix) if path.suffix in _KINDS and path.is_file() else None

    curves, photos = io.BytesIO(), metrics["photos"]
    training_curves(run, metrics).savefig(curves, format="png", dpi=110)
    page = (
        Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
        .from_string(_TEMPLATE.read_text(encoding="utf-8"))
        .render(
            name=run.resolve().name,
            metrics=metrics,
            verdict=verdict_on(run, metrics),
            summary=describe_run(metrics),
            picture=picture,
            episodes=[picture(it.name, "pictures/episodes") for it in sorted(run.glob("pictures/episodes/*.jpg"))],
            adaptation=adaptation_table(photos["adaptation"]) if "adaptation" in photos else None,
            gaps={name: gap_table(gap) for name, gap in photos["gap"].items()},
            breaks=breaking_points(metrics["sweep"]) if "sweep" in metrics else [],
            results=results_table(metrics["transfer"]) if "transfer" in metrics else None,
            weights=WEIGHTS,
            curves=_inline(curves.getvalue(), ".png"),
            times=[[name.replace("_", " "), clock(seconds)] for name, seconds in metrics["seconds"].items()],
        )
    )
    write_bytes(run / "report.html", page.encode(errors="replace"))  # A file's name need not be valid Unicode.

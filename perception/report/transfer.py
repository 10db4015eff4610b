"""A run's results in simulation, against those that it has from reality."""

from collections.abc import Mapping
from typing import Any

from perception.metrics.transfer import relative_gap, similarity, weighted_score

WEIGHTS = {"task": 0.4, "pose": 0.3, "paths": 0.2, "features": 0.1}
_TITLES = {
    "success_percent": "Task success, %",
    "add_recall": "ADD(-S) recall",
    "mssd_recall": "MSSD recall",
    "mspd_recall": "MSPD recall",
}


def compare_results(metrics: Mapping[str, Any]) -> dict[str, Any] | None:
    """None until there is a labelled scene or a deployment."""
    deployment, scene = metrics.get("deployment", {}), metrics.get("labelled_scene", {})
    sim = metrics.get("policy", {}) | metrics.get("stand_in_scene", {})
    rows = {
        key: {"sim": sim[key], "real": real[key]}
        | {"relative_gap": relative_gap(sim[key], real[key]), "similarity": similarity(sim[key], real[key])}
        for real in (deployment, scene)
        for key in _TITLES
        if key in sim and key in real
    }
    index = metrics["photos"].get("adaptation", {}).get("after", {}).get("reality_gap_index")
    poses: list[Any] = [row["similarity"] for key, row in rows.items() if key.endswith("recall")]
    parts = {
        "task": rows.get("success_percent", {}).get("similarity"),
        "pose": sum(poses) / len(poses) if poses else None,
        "paths": deployment.get("ndtw"),
        "features": None if index is None else 1 / (1 + index),
    }
    scores = {name: score for name, score in parts.items() if score is not None}
    if not scores.keys() - {"features"}:
        return None
    return {"results": rows, "reality_gap_index": index, "scores": scores, "overall": weighted_score(scores, WEIGHTS)}


def results_table(transfer: Mapping[str, Any]) -> list[list[str]]:
    return [["", "Simulation", "Measured", "Relative gap", "Similarity"]] + [
        [
            _TITLES[key],
            f"{row['sim']:.1f}",
            f"{row['real']:.1f}",
            "none" if row["relative_gap"] is None else f"{row['relative_gap']:+.2f}",
            f"{row['similarity']:.2f}",
        ]
        for key, row in transfer["results"].items()
    ]

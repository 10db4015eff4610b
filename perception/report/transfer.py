"""Sim-to-real transfer: a run's results in simulation, against the same results on a labelled scene or an arm."""

from perception.metrics.transfer import relative_gap, similarity, weighted_score
from perception.report.schema import RunMetrics, Transfer, TransferRow

WEIGHTS = {"task": 0.4, "pose": 0.3, "paths": 0.2, "features": 0.1}
"""Of each component in the overall transfer score."""

_RECALLS = ("add_recall", "mssd_recall", "mspd_recall")
_TITLES = {
    "success_percent": "Task success, %",
    "add_recall": "ADD(-S) recall",
    "mssd_recall": "MSSD recall",
    "mspd_recall": "MSPD recall",
}


def compare_results(metrics: RunMetrics) -> Transfer | None:
    """Returns None until a labelled scene or a deployment gives something to compare with."""
    rows = _paired_results(metrics)
    deployment = metrics.get("deployment")
    scores = {}
    if "success_percent" in rows:
        scores["task"] = rows["success_percent"]["similarity"]
    recall_similarities = [rows[key]["similarity"] for key in _RECALLS if key in rows]
    if recall_similarities:
        scores["pose"] = sum(recall_similarities) / len(recall_similarities)
    if deployment and "ndtw" in deployment:
        scores["paths"] = deployment["ndtw"]
    if not scores:
        return None

    # The feature gap needs no labels, so it only adds to a comparison and is never one alone.
    gap_index = _reality_gap_index(metrics)
    if gap_index is not None:
        scores["features"] = 1 / (1 + gap_index)
    return {
        "results": rows,
        "reality_gap_index": gap_index,
        "scores": scores,
        "overall": weighted_score(scores, WEIGHTS),
    }


def _paired_results(metrics: RunMetrics) -> dict[str, TransferRow]:
    """The results that the run has both from simulation and from measurement."""
    rows = {}
    policy = metrics.get("policy")
    deployment = metrics.get("deployment")
    if policy and deployment and "success_percent" in deployment:
        rows["success_percent"] = _row(policy["success_percent"], deployment["success_percent"])

    simulated_scene = metrics.get("stand_in_scene")
    real_scene = metrics.get("labelled_scene")
    if simulated_scene and real_scene:
        rows["add_recall"] = _row(simulated_scene["add_recall"], real_scene["add_recall"])
        rows["mssd_recall"] = _row(simulated_scene["mssd_recall"], real_scene["mssd_recall"])
        rows["mspd_recall"] = _row(simulated_scene["mspd_recall"], real_scene["mspd_recall"])
    return rows


def _row(sim: float, real: float) -> TransferRow:
    return {"sim": sim, "real": real, "relative_gap": relative_gap(sim, real), "similarity": similarity(sim, real)}


def _reality_gap_index(metrics: RunMetrics) -> float | None:
    """That of the chosen encoder, if the gap was measured."""
    photos = metrics["photos"]
    if "adaptation" not in photos:
        return None
    return photos["adaptation"]["after"]["reality_gap_index"]


def results_table(transfer: Transfer) -> list[list[str]]:
    """A header, and one row for each result."""
    rows = [["", "Simulation", "Measured", "Relative gap", "Similarity"]]
    for key, result in transfer["results"].items():
        gap = "none" if result["relative_gap"] is None else f"{result['relative_gap']:+.2f}"
        rows.append([_TITLES[key], f"{result['sim']:.1f}", f"{result['real']:.1f}", gap, f"{result['similarity']:.2f}"])
    return rows

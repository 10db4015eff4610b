import pytest

from perception.formats.configs import merged
from perception.report.transfer import compare_results
from perception.report.verdict import judge

# Good results, with only the keys of metrics.json that the verdict and the comparison read.
ENCODER = {
    "photos": {"source": "camera", "count": 100, "found": 95, "median_confidence": 0.8},
    "training": {"steps": 5000, "diverged": False},
}
POLICY = {"policy": {"success_percent": 90}}
SCENE = {"labelled_scene": {"mspd_recall": 80}}


def deployed(success_percent, interval=(0, 100), judged=20, simulated=False):
    deployment = {"simulated": simulated, "judged": judged, "success_percent": success_percent, "interval_95": interval}
    return {"deployment": deployment}


@pytest.mark.parametrize(
    ("changes", "level", "in_headline", "in_steps"),
    [
        ({}, "unproven", "accuracy is not measured", "--scene"),
        ({"photos": {"source": "simulated stand-in"}}, "unproven", "No photo here is from a real camera", "own part"),
        ({"photos": {"found": 50}}, "weak", "50 of 100", "preview"),
        ({"photos": {"found": 9}, "training": {"steps": 200, "diverged": True}}, "bad", "9 of 100", "only 200 steps"),
        ({"photos": {"count": 12, "found": 12, "median_confidence": 0.3}}, "weak", "unsure", "only 12 photos"),
        ({"labelled_scene": {"mspd_recall": 12}}, "bad", "poses are poor", "camera file"),
        ({"labelled_scene": {"mspd_recall": 1, "lies_on_object": 8}}, "bad", "on object 8", "--object-id 8"),
        (SCENE | POLICY, "unproven", "not proven on a real arm", "20 attempts"),
        (SCENE | POLICY | deployed(95, simulated=True), "unproven", "not proven on a real arm", "20 attempts"),
        (SCENE | POLICY | deployed(100, judged=3), "unproven", "not proven on a real arm", "20 attempts"),
        (POLICY | deployed(10, interval=(3, 30)), "bad", "10% of 20", "identify"),
        (POLICY | deployed(0, interval=(0, 80), judged=1), "weak", "0% of 1", "identify"),
        (POLICY | deployed(90), "good", "works on your arm", "--scene"),
        ({"policy": {"success_percent": 50}, "sweep": {"success_percent": 95}}, "weak", "50%", "Add photos"),
    ],
)
def test_the_verdict_claims_no_more_than_was_measured(changes, level, in_headline, in_steps):
    verdict = judge(merged(ENCODER, changes))
    assert verdict.level == level
    assert in_headline in verdict.headline
    assert in_steps in " ".join(verdict.steps)


PIXELS = {
    "observation": "pixels",
    "training": {"candidates": [{"chosen": False, "score": 0.1}, {"chosen": True, "score": 0.8}]},
    "held_out_frames": {"median_position_error_m": 0.01},
}


def labelled(mean_error):
    return {"labelled_frames": {"mean_position_error_m": mean_error}}


def pixel_policy(control_percent):
    return {"policy": {"success_percent": 95, "with_other_episodes_frames": {"success_percent": control_percent}}}


FAR_OFF_IN_SIMULATION = {"held_out_frames": {"median_position_error_m": 0.1}}


@pytest.mark.parametrize(
    ("changes", "level", "in_headline", "in_steps"),
    [
        ({}, "unproven", "accuracy is not measured", "labels.csv"),
        ({"photos": {"source": "simulated stand-in"}}, "unproven", "No photo here", "--observation pixels"),
        ({"training": {"candidates": [{"chosen": True, "score": 0.2}]}}, "weak", "score is 0.20", "--minutes"),
        (FAR_OFF_IN_SIMULATION, "weak", "held-out simulated camera", "--minutes"),
        (FAR_OFF_IN_SIMULATION | {"photos": {"source": "simulated stand-in"}}, "bad", "10.0 cm", "--minutes"),
        (FAR_OFF_IN_SIMULATION | labelled(0.015), "good", "works on your labelled photos", ""),
        (labelled(0.04), "weak", "4.0 cm", "mount"),
        (labelled(0.2), "bad", "20.0 cm", "mount"),
        (labelled(0.015) | pixel_policy(5), "unproven", "not proven on a real arm", "20 attempts"),
        (labelled(0.015) | pixel_policy(80), "weak", "still succeeds in 80%", "workcell.region"),
        (pixel_policy(5) | deployed(10, interval=(3, 30)), "bad", "10% of 20", "where the policy was trained"),
    ],
)
def test_the_verdict_on_a_pixel_run(changes, level, in_headline, in_steps):
    verdict = judge(merged(merged(ENCODER, PIXELS), changes))
    assert verdict.level == level
    assert in_headline in verdict.headline
    assert in_steps in " ".join(verdict.steps)


def test_results_are_compared_only_where_both_sides_exist():
    feature_gap = {"photos": {"adaptation": {"after": {"reality_gap_index": 1.0}}}}
    metrics = merged(ENCODER | POLICY, feature_gap)
    assert compare_results(metrics | SCENE) is None

    deployment = merged(deployed(45), {"deployment": {"ndtw": 0.8}})
    transfer = compare_results(metrics | deployment)

    assert transfer["results"] == {"success_percent": {"sim": 90, "real": 45, "relative_gap": 0.5, "similarity": 0.5}}
    assert transfer["scores"] == {"task": 0.5, "paths": 0.8, "features": 0.5}
    assert transfer["overall"] == pytest.approx((0.4 * 0.5 + 0.2 * 0.8 + 0.1 * 0.5) / 0.7)

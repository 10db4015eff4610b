import pytest

from perception.formats.configs import merged
from perception.report.transfer import compare_results
from perception.report.verdict import judge

RUN = {
    "photos": {"source": "camera", "count": 100, "found": 95, "median_confidence": 0.8},
    "training": {"steps": 5000, "diverged": False},
}
POLICY = {"policy": {"success_percent": 90}}
SCENE = {"labelled_scene": {"mspd_recall": 80}}


def arm(percent, interval=(0, 100), **others):
    return {
        "deployment": {"simulated": False, "judged": 20, "success_percent": percent, "interval_95": interval} | others
    }


@pytest.mark.parametrize(
    ("changes", "level", "headline", "step"),
    [
        ({}, "unproven", "accuracy is not measured", "--scene"),
        ({"photos": {"source": "simulated stand-in"}}, "unproven", "No photo here is from a real camera", "own part"),
        ({"photos": {"found": 50}}, "weak", "50 of 100", "preview"),
        ({"photos": {"found": 9}, "training": {"steps": 200, "diverged": True}}, "bad", "9 of 100", "only 200 steps"),
        ({"photos": {"count": 12, "found": 12, "median_confidence": 0.3}}, "weak", "unsure", "only 12 photos"),
        ({"labelled_scene": {"mspd_recall": 12}}, "bad", "poses are poor", "camera file"),
        ({"labelled_scene": {"mspd_recall": 1, "lies_on_object": 8}}, "bad", "on object 8", "--object-id 8"),
        (SCENE | POLICY, "unproven", "not proven on a real arm", "20 attempts"),
        (SCENE | POLICY | arm(95, simulated=True), "unproven", "not proven on a real arm", "20 attempts"),
        (SCENE | POLICY | arm(100, judged=3), "unproven", "not proven on a real arm", "20 attempts"),
        (POLICY | arm(10, (3, 30)), "bad", "10% of 20", "identify"),
        (POLICY | arm(0, (0, 80), judged=1), "weak", "0% of 1", "identify"),
        (POLICY | arm(90), "good", "works on your arm", "--scene"),
        ({"policy": {"success_percent": 50}, "sweep": {"success_percent": 95}}, "weak", "50%", "Add photos"),
    ],
)
def test_the_verdict_claims_no_more_than_was_measured(changes, level, headline, step):
    verdict = judge(merged(RUN, changes))
    assert (verdict.level, headline in verdict.headline, step in " ".join(verdict.steps)) == (level, True, True)


def test_results_are_compared_only_where_both_sides_exist():
    run = merged(RUN | POLICY, {"photos": {"adaptation": {"after": {"reality_gap_index": 1.0}}}})
    assert compare_results(run | SCENE) is None
    both = compare_results(run | arm(45, ndtw=0.8))
    assert both["results"] == {"success_percent": {"sim": 90, "real": 45, "relative_gap": 0.5, "similarity": 0.5}}
    assert both["overall"] == pytest.approx((0.4 * 0.5 + 0.2 * 0.8 + 0.1 * 0.5) / 0.7)

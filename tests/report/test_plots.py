import os

from torch.utils.tensorboard import SummaryWriter

from perception.report.plots import training_curves


def write_log(folder, losses_by_step, modified):
    with SummaryWriter(folder) as writer:
        for step, loss in losses_by_step.items():
            writer.add_scalar("loss/mask", loss, step)
            writer.add_scalar("loss/total", loss, step)
            writer.add_scalar("learning_rate", 0.1, step)
    (log,) = folder.iterdir()
    os.utime(log, (modified, modified))


def test_a_resumed_training_gives_one_curve_for_each_loss_term(tmp_path):
    write_log(tmp_path / "encoder/version_0", {1: 4.0, 2: 9.0}, modified=1000)
    write_log(tmp_path / "encoder/version_1", {2: 3.0, 3: 2.0}, modified=2000)

    (axes,) = training_curves(tmp_path, {}).axes

    (curve,) = axes.lines
    assert curve.get_label() == "mask"
    assert curve.get_xydata().tolist() == [[1, 4], [2, 3], [3, 2]]


def test_the_phases_of_policy_training_follow_each_other(tmp_path):
    training = {"success_percent": [50, 90], "earlier_success": {"teacher": [], "imitation": [10, 20, 30]}}

    _, axes = training_curves(tmp_path, {"policy_training": training}).axes

    iterations_by_phase = {curve.get_label(): list(curve.get_xdata()) for curve in axes.lines}
    assert iterations_by_phase == {"imitation": [1, 2, 3], "PPO": [4, 5]}

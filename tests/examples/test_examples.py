"""The examples for mjlab and Isaac Lab need environments of their own, so only Gymnasium's is run."""

import re
import runpy
import sys
from pathlib import Path

import perception

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_gymnasium_loop_observes_features(released, monkeypatch, capsys):
    checkpoint = released / "run/encoder/best.ckpt"
    monkeypatch.setattr(sys, "argv", ["example", str(checkpoint), "--num-envs=2", "--steps=3"])
    runpy.run_path(str(EXAMPLES / "gymnasium_features.py"), run_name="__main__")
    (size,) = re.findall(r"Observations: \(2, (\d+)\)", capsys.readouterr().out)
    assert int(size) > perception.load_encoder(checkpoint).feature_dim

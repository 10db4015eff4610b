from dataclasses import replace

import numpy as np

from perception.adapt.learned_texture import LearntLook


def test_colours_learnt_from_some_views_paint_others(dataset, rng):
    frames = [dataset[index] for index in range(len(dataset))]
    frames = [frame for frame in frames if frame.instances and frame.instances[0].visible.sum() > 200]
    look = LearntLook(dataset.mesh.part, frames[4:])

    def hues(frame):
        colours = frame.rgb[frame.instances[0].visible] + 1.0
        return colours / colours.sum(axis=1, keepdims=True)

    errors, guesses = [], []
    for frame in frames[:4]:
        blank = replace(frame, rgb=np.zeros_like(frame.rgb))
        painted = look.paint(blank, rng)
        assert not painted.rgb[~frame.instances[0].visible].any()
        errors.append(np.abs(hues(painted) - hues(frame)).mean())
        guesses.append(np.abs(hues(frame).mean(axis=0) - hues(frame)).mean())
    assert np.mean(errors) < 0.6 * np.mean(guesses)  # Far better than one colour for the whole part.

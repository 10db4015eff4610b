"""How much work a run with `--observation pixels` does.

The image width is `render.scene.pixels.width`. The policy's full counts are the defaults of its own config.
"""

from perception.pipeline.config import Overrides

# The most of a run's minutes that each of these may take. The encoder gets the rest.
PSEUDO_LABELLING_FRACTION = 0.05
POLICY_TRAINING_FRACTION = 0.4
POLICY_SCORING_FRACTION = 0.12

RENDER_FRACTION = 0.12
"""Of the time that rendering the dataset and training the encoder have between them."""
MAX_FRAMES_PER_STEP = 8
"""More frames than this for each training step would hardly be seen twice."""
MIN_USEFUL_IMAGES = 6000
"""Training images. With fewer, a run warns that its minutes are too few."""
MIN_PHOTOS = 40
"""Used if there are that many, however few the minutes are. They cost little, and give the real background."""
MIN_POLICY_FRACTION = 0.1
"""Of the policy's full counts, however few the minutes are."""
HELD_OUT_FRAMES = 200
"""Of the held-out simulated camera, on which the encoder is scored. A tiny run has no more than it trained on."""

DEMO_DEFAULTS: Overrides = {
    "minutes": 15.0,
    "fit": {"model": {"network": {"max_stride": 8}}, "data": {"batch_size": 16}},
}
DEMO_ENCODER_COUNTS: Overrides = {"counts": {"frames": 3000, "steps": 600, "photos": 24}}
DEMO_REACH_COUNTS: Overrides = {"counts": {"policy_iterations": 100, "episodes": 50}}

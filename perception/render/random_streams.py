"""The numbers of the random streams that a dataset is drawn from.

A generator is seeded with `[config.seed, stream, ...]`. Changing a number would change every dataset.
"""

TEXTURE_STREAM = 0
FRAME_STREAM = 1
DOME_STREAM = 4
BOP_LABEL_ORDER_STREAM = 5
PILE_STREAM = 9
EPISODE_STREAM = 10
APPEARANCE_STREAM = 11
SHARED_LIGHT_STREAM = 12

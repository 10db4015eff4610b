"""Runs in LeRobot's environment: loads the dataset in the first folder, and writes a copy of it to the second.

LeRobot encodes the copy's video in AV1.
"""

import sys
from pathlib import Path

from lerobot.datasets.lerobot_dataset import LeRobotDataset

source = LeRobotDataset("local/source", root=Path(sys.argv[1]), video_backend="pyav")
keys = ["action", "observation.state", *source.meta.camera_keys]
features = {key: {name: source.features[key][name] for name in ("dtype", "shape", "names")} for key in keys}
copy = LeRobotDataset.create("local/copy", source.fps, features, root=Path(sys.argv[2]))
for index in range(len(source)):
    row = source[index]
    frame = {key: row[key].numpy() for key in keys[:2]}
    frame |= {key: (255 * row[key]).round().byte().permute(1, 2, 0).numpy() for key in keys[2:]}
    copy.add_frame(frame | {"task": row["task"]})
    if index + 1 == source.meta.episodes[int(row["episode_index"])]["dataset_to_index"]:
        copy.save_episode(parallel_encoding=False)
copy.finalize()
print(row["task"], source.meta.stats["action"]["mean"].tolist())

"""Reads the images of a LeRobot dataset, from its videos or its tables."""

import io
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from perception.console import say
from perception.errors import UserError, require
from perception.formats.files import expecting, one_line
from perception.formats.lerobot.dataset import Episode, LeRobotDataset, read_table

_SEEK_SECONDS = 1.0  # To a frame that is further ahead, seeking is quicker than decoding.


def episodes_with_frames(dataset: LeRobotDataset, camera: str) -> list[Episode]:
    """Those whose video is there. A partial download may lack some."""
    if dataset.features[camera]["dtype"] == "image":
        return dataset.episodes
    paths = {episode.index: dataset.video_of(camera, episode.index)[0] for episode in dataset.episodes}
    present = [episode for episode in dataset.episodes if paths[episode.index].is_file()]
    require(
        present,
        f"{dataset.folder} has no videos of {camera}: {next(iter(paths.values()))} is missing. Download them too. "
        "`sim2real identify` needs none.",
    )
    if len(present) < len(paths):
        say(f"{len(paths) - len(present)} episodes of {dataset.folder} have no video of {camera}, and are left out.")
    return present


def read_episode_frames(
    dataset: LeRobotDataset, camera: str, episode: Episode, rows: np.ndarray
) -> Iterator[np.ndarray]:
    """Yields the (H, W, 3) uint8 RGB image of each of an episode's `rows` (n,), which must not go back."""
    if dataset.features[camera]["dtype"] == "image":
        return _read_stored_images(dataset, camera, episode, rows)
    path, start = dataset.video_of(camera, episode.index)
    return _read_video_frames(path, start + episode.time[rows], 1 / dataset.fps)


def _read_video_frames(path: Path, times: np.ndarray, period: float) -> Iterator[np.ndarray]:
    """OpenCV's builds cannot decode AV1, which is LeRobot's default."""
    import av
    from av.video.reformatter import Interpolation

    # The default conversion rounds down, by about two levels.
    exact_colours = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
    try:
        with path.open("rb") as file, av.open(file, "r", format="mp4") as container:
            require(container.streams.video, f"{path} holds no video. Download it again.")
            stream = container.streams.video[0]
            stream.codec_context.thread_count = 1  # Each seek would wait for the other threads' frames.
            frames = container.decode(stream)
            frame = None
            for time in times.tolist():
                if frame is None or time - frame.time > _SEEK_SECONDS:
                    container.seek(int(time / (stream.time_base or 1)), stream=stream)
                    frames = container.decode(stream)
                    frame = next(frames, None)
                while frame is not None and frame.time < time - period / 2:
                    frame = next(frames, None)
                if frame is None:
                    raise UserError(f"{path} ends before {time:.2f} s, where its episode does not. Download it again.")
                yield frame.to_ndarray(format="rgb24", interpolation=exact_colours)
    except av.FFmpegError as error:
        raise UserError(f"{path} is damaged ({one_line(error)}). If it came from git, run `git lfs pull`.") from error


def _read_stored_images(
    dataset: LeRobotDataset, camera: str, episode: Episode, rows: np.ndarray
) -> Iterator[np.ndarray]:
    from PIL import Image

    for path in dataset.data_files:
        in_episode = read_table(path, ["episode_index"])["episode_index"].to_numpy() == episode.index
        if not in_episode.any():
            continue
        with expecting(path, f"a table with the images of {camera}"):
            images = read_table(path, [camera, "frame_index"]).filter(in_episode).sort_by("frame_index")[camera]
            for row in rows.tolist():
                yield np.array(
                    Image.open(io.BytesIO(images[row]["bytes"].as_py()), formats=["PNG", "JPEG"]).convert("RGB")
                )


def count_frames(source: Path) -> tuple[int, float]:
    """The number of a source's rows, and their rate."""
    dataset = LeRobotDataset(source)
    return sum(len(episode.time) for episode in dataset.episodes), dataset.fps


def read_all_frames(source: Path, stride: int = 1) -> Iterator[tuple[int, np.ndarray]]:
    """Yields every `stride`-th frame of the source's camera, after its number among the frames of all episodes."""
    dataset = LeRobotDataset(source)
    camera = dataset.choose_camera()
    first_number = 0
    for episode in episodes_with_frames(dataset, camera):
        rows = np.arange(-first_number % stride, len(episode.time), stride)
        yield from zip((first_number + rows).tolist(), read_episode_frames(dataset, camera, episode, rows), strict=True)
        first_number += len(episode.time)

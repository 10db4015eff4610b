"""Makes the benchmarks' models/ and desk/ from BOP's LM-O download."""

import argparse
import shutil
from pathlib import Path

from PIL import Image

from perception.formats.files import copy_folder, read_json, write_json

_SCENE = Path("test/000002")
_FRAMES_PER_BLOCK = 10
_JPEG_QUALITY = 96


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lmo", type=Path, help="a folder with camera.json, models/ and test/000002/")
    parser.add_argument("data", type=Path, help="a new folder")
    options = parser.parse_args()
    scene = options.lmo / _SCENE
    desk = options.data / "desk"
    test_ids = []
    copy_folder(options.lmo / "models", options.data / "models")
    # Neighbouring frames are nearly alike, so the two sides take turns by blocks.
    for number, path in enumerate(sorted((scene / "rgb").iterdir())):
        is_test = number // _FRAMES_PER_BLOCK % 2 == 1
        folder = desk / (_SCENE / "rgb" if is_test else "unlabelled")
        folder.mkdir(parents=True, exist_ok=True)
        Image.open(path).save(folder / f"{path.stem}.jpg", quality=_JPEG_QUALITY, subsampling=0)
        if is_test:
            test_ids.append(str(int(path.stem)))
    for name in ("scene_camera.json", "scene_gt.json", "scene_gt_info.json"):
        rows = read_json(scene / name)
        write_json(desk / _SCENE / name, {key: rows[key] for key in test_ids})
    shutil.copy(options.lmo / "camera.json", desk)


if __name__ == "__main__":
    main()

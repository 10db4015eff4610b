"""Makes the benchmarks' models/ and desk/ from BOP's LM-O download."""

import argparse
import shutil
from pathlib import Path

from PIL import Image

from perception.formats.files import read_json, write_json

_SCENE, _BLOCK, _QUALITY = Path("test/000002"), 10, 96


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lmo", type=Path, help="a folder with camera.json, models/ and test/000002/")
    parser.add_argument("data", type=Path, help="a new folder")
    options = parser.parse_args()
    scene, desk, held_back = options.lmo / _SCENE, options.data / "desk", []
    shutil.copytree(options.lmo / "models", options.data / "models")
    # Neighbouring frames are nearly alike, so the two sides take turns by blocks.
    for number, path in enumerate(sorted((scene / "rgb").iterdir())):
        is_test = number // _BLOCK % 2
        folder = desk / (_SCENE / "rgb" if is_test else "unlabelled")
        folder.mkdir(parents=True, exist_ok=True)
        Image.open(path).save(folder / f"{path.stem}.jpg", quality=_QUALITY, subsampling=0)
        held_back += [str(int(path.stem))] * is_test
    for name in ("scene_camera.json", "scene_gt.json", "scene_gt_info.json"):
        rows = read_json(scene / name)
        write_json(desk / _SCENE / name, {key: rows[key] for key in held_back})
    shutil.copy(options.lmo / "camera.json", desk)


if __name__ == "__main__":
    main()

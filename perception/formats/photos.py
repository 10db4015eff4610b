"""What counts as a photo in a capture folder, for every command, and which images there belong to photos."""

import re
from pathlib import Path
from typing import Literal

from perception.formats.images import list_images

Role = Literal["photo", "depth", "other"]

_ROLE_BY_WORD: dict[str, Role] = {
    **dict.fromkeys(("rgb", "color", "colour", "gray", "grey"), "photo"),
    **dict.fromkeys(("depth", "depths"), "depth"),
    **dict.fromkeys(("mask", "masks", "seg", "segmentation", "label", "labels", "normal", "normals"), "other"),
    **dict.fromkeys(("ir", "infra", "infrared", "overlay", "overlays", "vis"), "other"),
}
# A folder's name tells its role only if it has no other words than these. `depth_trial_2` may well hold photos.
_QUALIFIERS = {"aligned", "to", "raw", "rect", "image", "images", "map", "maps", "visib", "track", "gt", "instance"}
_LOSSLESS_SUFFIXES = (".png", ".tif", ".tiff", ".pgm")
_ROLES_IN_FILE_NAMES = ("depth", "mask", "label", "seg", "infrared")
_TEST_FOLDER = re.compile(r"(^|/)test(_\w+/\d{6})?($|/)", re.IGNORECASE)  # BOP also has test_SENSOR/NNNNNN.
_COLOUR_IN_NAME = re.compile("rgb|colou?r", re.IGNORECASE)


def _words(name: str) -> list[str]:
    return re.findall("[a-z]+", name.lower())


def folder_role(name: str) -> Role:
    """As in `depth`, `mask_visib` or `aligned_depth_to_color`, the first word that names a role decides."""
    words = [word for word in _words(name) if word not in _QUALIFIERS]
    return _ROLE_BY_WORD[words[0]] if words and all(word in _ROLE_BY_WORD for word in words) else "photo"


def is_photo(relative_path: Path) -> bool:
    """Whether an image in a capture folder is no depth image, mask or the like, by its folders and its name."""
    if any(folder_role(name) != "photo" for name in relative_path.parts[:-1]):
        return False
    words = _words(relative_path.stem)
    names_a_role = any(word in _ROLES_IN_FILE_NAMES for word in words) and not _COLOUR_IN_NAME.match(words[0])
    return not (names_a_role and relative_path.suffix.lower() in _LOSSLESS_SUFFIXES)


def is_for_training(relative_path: Path) -> bool:
    """Whether one of `list_photos` is no stand-in from a folder of depth or masks, and in no folder of test images."""
    folders = relative_path.parts[:-1]
    return all(folder_role(name) == "photo" for name in folders) and not _TEST_FOLDER.search("/".join(folders))


def list_photos(folder: Path) -> list[Path]:
    """Lists the photos in a folder and below it, sorted. If it has none, its other images stand for them."""
    paths = list_images(folder)
    photos = [path for path in paths if is_photo(path.relative_to(folder))]
    parents = {path.parent for path in photos}
    # BOP's scenes may have each image in both.
    photos = [path for path in photos if path.parent.name != "gray" or path.parent.with_name("rgb") not in parents]
    return photos or paths


def depth_candidates(photo: Path) -> list[Path]:
    """Where a photo's depth image may be, the most usual place first."""
    parents = (photo.parent, photo.absolute().parent.parent)
    folders = [parent / name for name in ("depth", "Depth", "depths", "aligned_depth_to_color") for parent in parents]
    places = [(folder, photo.stem) for folder in folders]
    if _COLOUR_IN_NAME.search(photo.stem):
        stems = [_COLOUR_IN_NAME.sub(word, photo.stem) for word in ("depth", "Depth")]
        places += [(folder, stem) for folder in (photo.parent, *folders[:2]) for stem in stems]
    places.append((photo.parent, f"{photo.stem}_depth"))
    return [folder / f"{stem}{suffix}" for folder, stem in places for suffix in (".png", ".tif", ".tiff")]

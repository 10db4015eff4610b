"""Runs under Isaac Sim's own interpreter, 5.1 or 6.x, and needs only numpy there. `sim2real render` starts it.

Its one argument is a JSON file: `stage`, `camera`, `labelled` (prim paths), `size` (width, height), `gpu` and
`path_tracing`, and optionally `more_cameras`, `hook` and `hook_roots`.
Each line on standard input is a JSON request: `scene`, a USD layer over that stage, and `subframes`.
The answer is an .npz file beside the scene, since Isaac Sim fills standard output. It ends when its input does.
"""

import json
import math
import os
import queue
import resource
import runpy
import sys
import threading
import time
import traceback
from importlib import import_module
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np

HOOK_FAILED = "HOOK FAILED: "
"""Starts the line of the log that says where."""

# Kit is the Omniverse application framework that Isaac Sim is built on.
_KIT_ARGUMENTS = [
    "--/exts/isaacsim.core.throttling/enable_async=false",  # It turns on asynchronous rendering, which skips frames.
    "--/app/asyncRendering=false",
    "--/app/settings/loadUserConfig=false",  # Settings left by another release give black images.
    "--/app/settings/persistent=false",  # Nor may ours replace the user's.
]
_RENDER_SETTINGS = {
    "/rtx/post/dlss/execMode": 2,  # Quality, for a renderer that uses DLSS regardless. The other modes spoil edges.
    "/rtx-transient/dlssg/enabled": False,
    "/rtx/dldenoiser/responsiveDenoising": False,  # It speckles saturated colours.
    "/rtx/rtpt/cached/enabled": False,  # The caches carry light from one scene to the next.
    "/rtx/rtpt/lightcache/cached/enabled": False,
}
_MAX_STEPS_PER_FRAME = 5  # The annotators can be empty after the first steps.
_IDLE_SECONDS = 2  # Rendering is paused after this long without a request.
_CLOSE_TIMEOUT_SECONDS = 20
_STDIN = 0


class WorkerSettings(TypedDict):
    """The content of the JSON file that is the worker's argument."""

    stage: str
    """The file of the base stage."""
    camera: str
    """The camera's prim."""
    labelled: list[str]
    """Prim paths. The pixels of each get its index plus 1 in `labels`."""
    size: tuple[int, int]
    """The width and the height of each camera's image."""
    gpu: int
    """The card's CUDA index."""
    path_tracing: bool
    more_cameras: NotRequired[list[str]]
    """With these, each image is a mosaic with a tile for each camera."""
    hook: NotRequired[str | None]
    """A Python file that defines `randomize(stage, root, rng)`, and perhaps `setup(stage, root)`."""
    hook_roots: NotRequired[list[str]]
    """The prims for which `setup` is called."""


class CaptureRequest(TypedDict):
    """One line of standard input."""

    scene: str
    """The file of a USD layer over the base stage."""
    subframes: int
    hook_seeds: NotRequired[dict[str, int]]
    """The prims for which `randomize` is called, and the seed of each call's generator."""


class CaptureArrays(TypedDict):
    """The content of an answer's .npz file. `process.Capture` describes each entry."""

    rgb: np.ndarray
    depth: np.ndarray
    labels: np.ndarray
    layout: str
    peak_megabytes: float


def listen() -> queue.Queue[CaptureRequest | None]:
    """Returns a queue that a thread fills with the requests, and with None once standard input ends."""
    # Standard input is moved aside, so that no request can answer Isaac Sim's question about its licence.
    lines = os.fdopen(os.dup(_STDIN))
    os.dup2(os.open(os.devnull, os.O_RDONLY), _STDIN)
    requests: queue.Queue[CaptureRequest | None] = queue.Queue()

    def read_requests() -> None:
        try:
            for line in lines:
                requests.put(json.loads(line))
        finally:
            requests.put(None)
            time.sleep(_CLOSE_TIMEOUT_SECONDS)
            os._exit(1)  # A hung Kit must not hold the GPU once the job has gone.

    threading.Thread(target=read_requests, daemon=True).start()
    return requests


def start_app(settings: WorkerSettings) -> Any:
    """Starts Isaac Sim, and returns its `SimulationApp`."""
    launch_config = {
        "headless": True,
        "disable_viewport_updates": True,  # Nobody looks at it, and it has more pixels than all the cameras.
        "physics_gpu": settings["gpu"],
        "multi_gpu": False,  # On two GPUs, masks are empty at random.
        "anti_aliasing": 0,  # It adds noise to depth. Frames are drawn large and reduced instead.
        "enable_crashreporter": False,
        # `active_gpu` would count the cards in Vulkan's order. The comma makes the value a list.
        "extra_args": [*_KIT_ARGUMENTS, f"--/renderer/multiGpu/activeCudaGpus={settings['gpu']},"],
    }
    if settings["path_tracing"]:  # Otherwise the default is left, as the real-time renderer's name varies by release.
        launch_config["renderer"] = "PathTracing"
    return import_module("isaacsim").SimulationApp(launch_config)


class Hook:
    """The user's own randomizers. An error in them ends the worker, and is marked as theirs in the log."""

    def __init__(self, path: str) -> None:
        self._path = path
        sys.path.insert(0, str(Path(path).parent))  # As for a script, so that it can import the files beside it.
        self._functions = self._call(runpy.run_path, path)
        if "randomize" not in self._functions:
            self._fail(f"{path} defines no randomize(stage, root, rng)")

    def setup(self, stage: Any, root: str) -> None:
        if "setup" in self._functions:
            self._call(self._functions["setup"], stage, root)

    def randomize(self, stage: Any, root: str, seed: int) -> None:
        self._call(self._functions["randomize"], stage, root, np.random.default_rng(seed))

    def _call(self, function: Any, *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [f", line {frame.lineno}" for frame in frames if frame.filename == self._path]
            self._fail(f"{self._path}{''.join(lines[-1:])}: {type(error).__name__}: {' '.join(str(error).split())}")

    @staticmethod
    def _fail(cause: str) -> None:
        print(f"\n{HOOK_FAILED}{cause}", flush=True)
        raise RuntimeError(cause)


class CaptureSession:
    """One stage and one render product, which last as long as the process.

    Kit's modules are imported in here, because they can be loaded only once the app is running.
    """

    def __init__(self, app: Any, settings: WorkerSettings) -> None:
        cameras = [settings["camera"], *settings.get("more_cameras", [])]
        width, height = settings["size"]
        columns = math.ceil(math.sqrt(len(cameras)))
        self._app = app
        self._image_shape = (math.ceil(len(cameras) / columns) * height, columns * width)
        self._labels_by_prim = {path: 1 + index for index, path in enumerate(settings["labelled"])}
        self._replicator = import_module("omni.replicator.core")
        self._sdf = import_module("pxr.Sdf")
        self._context = import_module("omni.usd").get_context()

        self._replicator.orchestrator.set_capture_on_play(False)  # With it on, arrays come back empty.
        self._context.open_stage(settings["stage"])
        app.update()
        self._wait_for_assets()
        self._stage = self._context.get_stage()
        if not self._stage.GetPrimAtPath(cameras[0]):
            raise RuntimeError(f"Isaac Sim did not open {settings['stage']}")

        self._apply_render_settings()
        hook_path = settings.get("hook")
        self._hook = Hook(hook_path) if hook_path else None
        if self._hook:
            for root in settings.get("hook_roots", []):
                self._hook.setup(self._stage, root)
        self._render_product = self._create_render_product(cameras, (width, height))
        self._rgb_annotator = self._attach_annotator("rgb")
        self._depth_annotator = self._attach_annotator("distance_to_image_plane")
        self._instance_annotator = self._attach_annotator("instance_segmentation_fast", {"colorize": False})

    def _apply_render_settings(self) -> None:
        self._app.reset_render_settings()  # Opening a stage has replaced those that the app was launched with.
        kit_settings = import_module("carb.settings").get_settings()
        for key, value in _RENDER_SETTINGS.items():
            kit_settings.set(key, value)

    def _create_render_product(self, cameras: list[str], size: tuple[int, int]) -> Any:
        if len(cameras) == 1:
            product = self._replicator.create.render_product(cameras[0], resolution=size)
        else:
            product = self._replicator.create.render_product_tiled(cameras, tile_resolution=size)
        for path in cameras:
            tick_rate = self._stage.GetPrimAtPath(path).GetAttribute("omni:sensor:tickRate")
            if tick_rate:
                tick_rate.Set(0)  # The camera then renders on every step.
        return product

    def _attach_annotator(self, name: str, init_params: dict[str, bool] | None = None) -> Any:
        annotator = self._replicator.annotators.get(name, init_params=init_params)
        annotator.attach(self._render_product)
        return annotator

    def _wait_for_assets(self) -> None:
        self._app.update()
        while self._is_loading():
            self._app.update()
        self._app.update()

    def _is_loading(self) -> bool:
        pending_assets = self._context.get_stage_loading_status()[2]
        return bool(pending_assets or self._context.get_stage_streaming_status())

    def capture(self, request: CaptureRequest) -> CaptureArrays:
        """Draws one layer, `subframes` times over so that the previous one fades."""
        subframes = request["subframes"]
        self._render_product.hydra_texture.set_updates_enabled(True)
        self._apply_scene(Path(request["scene"]))
        if self._hook:
            for root, seed in request.get("hook_seeds", {}).items():
                self._hook.randomize(self._stage, root, seed)
        self._wait_for_assets()
        for _ in range(_MAX_STEPS_PER_FRAME):
            self._replicator.orchestrator.step(rt_subframes=subframes, delta_time=0.0)
            arrays = self._read_annotators()
            if arrays is not None:
                return arrays
        raise RuntimeError(f"Replicator gave no frame in {_MAX_STEPS_PER_FRAME} steps")

    def _apply_scene(self, scene_path: Path) -> None:
        """Copies the layer's values onto the open stage. Every edit costs RTX time, so equal ones are left out."""
        layer = self._sdf.Layer.OpenAsAnonymous(str(scene_path))
        if not layer:
            raise RuntimeError(f"{scene_path} is missing or damaged")
        paths: list[Any] = []
        layer.Traverse(self._sdf.Path.absoluteRootPath, paths.append)
        for path in paths:
            if not path.IsPrimPropertyPath():
                continue
            source = layer.GetPropertyAtPath(path)
            destination = self._stage.GetPropertyAtPath(path)
            if isinstance(source, self._sdf.RelationshipSpec):
                targets = list(source.targetPathList.explicitItems)
                if destination.GetTargets() != targets:
                    destination.SetTargets(targets)
            elif not _is_same_value(destination.Get(), source.default):
                destination.Set(source.default)

    def _read_annotators(self) -> CaptureArrays | None:
        """Returns None if there is no frame yet. Depth and ids may come as (H, W) or (H, W, 1)."""
        rgba = np.asarray(self._rgb_annotator.get_data())
        depth = np.asarray(self._depth_annotator.get_data())
        segmentation = self._instance_annotator.get_data()
        instance_ids = np.asarray(segmentation.get("data") if isinstance(segmentation, dict) else None)

        arrays = (rgba, depth, instance_ids)
        array_types = ", ".join(f"{array.dtype} {array.shape}" for array in arrays)
        if any(array.shape[:2] != self._image_shape for array in arrays):
            print(f"No frame of {self._image_shape} yet: {array_types}", flush=True)
            return None

        prims_by_id = segmentation["info"]["idToLabels"]
        id_types = " and ".join(sorted({type(instance_id).__name__ for instance_id in prims_by_id}))
        return CaptureArrays(
            rgb=rgba[..., :3],
            depth=depth.reshape(self._image_shape),
            labels=self._to_labels(instance_ids.reshape(self._image_shape), prims_by_id),
            layout=f"{array_types}; {id_types} ids",
            peak_megabytes=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        )

    def _to_labels(self, instance_ids: np.ndarray, prims_by_id: dict[int | str, str]) -> np.ndarray:
        """Replaces Replicator's ids, which may change from frame to frame, with the numbers of the labelled prims."""
        unique_ids, id_indices = np.unique(instance_ids, return_inverse=True)
        labels = np.zeros(len(unique_ids), np.uint16)
        for instance_id, prim_path in prims_by_id.items():
            labels[unique_ids == int(instance_id)] = self._labels_by_prim.get(prim_path, 0)
        return labels[id_indices].reshape(self._image_shape)

    def pause(self) -> None:
        """Stops rendering until the next capture. An idle render product would otherwise keep the GPU busy."""
        self._render_product.hydra_texture.set_updates_enabled(False)

    def close(self) -> None:
        self._replicator.orchestrator.wait_until_complete()
        for annotator in (self._rgb_annotator, self._depth_annotator, self._instance_annotator):
            annotator.detach()
        self._render_product.destroy()
        self._app.close()


def _is_same_value(current: Any, wanted: Any) -> bool:
    if hasattr(current, "resolvedPath"):  # An asset path that is read from a stage also holds where it was found.
        return current.path == wanted.path
    return bool(current == wanted)


def serve(settings: WorkerSettings) -> None:
    """Answers requests until standard input ends."""
    requests = listen()
    session = CaptureSession(start_app(settings), settings)
    while True:
        try:
            request = requests.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            session.pause()
            continue
        if request is None:
            break
        scene_path = Path(request["scene"])
        arrays = session.capture(request)
        # The file is renamed into place, so that the job never reads half of one.
        partial_path = scene_path.with_suffix(".partial.npz")
        np.savez(partial_path, **arrays)
        partial_path.replace(scene_path.with_suffix(".npz"))
    session.close()


def main() -> None:
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        print(f"usage: ISAAC_PYTHON {sys.argv[0]} JOB.json\n\n{__doc__}")
        asked_for_help = "-h" in sys.argv or "--help" in sys.argv
        sys.exit(0 if asked_for_help else 2)
    settings_path = Path(sys.argv.pop())  # It is removed, since Kit reads the arguments too.
    try:
        serve(json.loads(settings_path.read_text()))
    except Exception:
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)  # Closing the app would end the process with status 0.


if __name__ == "__main__":
    main()

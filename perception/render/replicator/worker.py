"""Runs under Isaac Sim's own interpreter, 5.1 or 6.x, and needs only numpy there. `sim2real render` starts it.

Its one argument is a JSON file: `stage`, `camera`, `labelled` (prim paths), `size` (width, height), `gpu` and
`path_tracing`. Each line on standard input is a JSON request: `scene`, a USD layer over that stage, and `subframes`.
The answer is an .npz file beside the scene, since Kit fills standard output. It ends when its input does.
"""

import json
import os
import queue
import resource
import sys
import threading
import time
import traceback
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

_KIT_ARGUMENTS = [
    "--/exts/isaacsim.core.throttling/enable_async=false",  # It turns on asynchronous rendering, which skips frames.
    "--/app/asyncRendering=false",
    "--/app/settings/loadUserConfig=false",  # Settings left by another release give black images.
    "--/app/settings/persistent=false",  # Nor may ours replace the user's.
]
_SETTINGS = {
    "/rtx/post/dlss/execMode": 2,  # Quality, for a renderer that uses DLSS regardless: the others spoil edges.
    "/rtx-transient/dlssg/enabled": False,
    "/rtx/dldenoiser/responsiveDenoising": False,  # It speckles saturated colours.
    "/rtx/rtpt/cached/enabled": False,  # The caches carry light from one scene to the next.
    "/rtx/rtpt/lightcache/cached/enabled": False,
}
_ANNOTATORS = {"rgb": None, "distance_to_image_plane": None, "instance_segmentation_fast": {"colorize": False}}
_STEPS_FOR_A_FRAME = 5
_IDLE_SECONDS, _CLOSING_SECONDS = 2, 20


def listen() -> queue.Queue[Any]:
    """Requests, and then None. They are taken off standard input, so that none can answer the licence's question."""
    lines, requests = os.fdopen(os.dup(0)), queue.Queue[Any]()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def read() -> None:
        try:
            for line in lines:
                requests.put(json.loads(line))
        finally:
            requests.put(None)
            time.sleep(_CLOSING_SECONDS)
            os._exit(1)  # A hung Kit must not hold the GPU once the job has gone.

    threading.Thread(target=read, daemon=True).start()
    return requests


def start_app(job: dict[str, Any]) -> Any:
    launch = {
        "headless": True,
        "active_gpu": job["gpu"],
        "multi_gpu": False,  # On two GPUs, masks are empty at random.
        "anti_aliasing": 0,  # It adds noise to depth. Frames are drawn large and reduced instead.
        "enable_crashreporter": False,
        "extra_args": _KIT_ARGUMENTS,
    }
    if job["path_tracing"]:  # The real-time default has another name in each release.
        launch["renderer"] = "PathTracing"
    return import_module("isaacsim").SimulationApp(launch)


class Studio:
    """One stage and one render product for the life of the process. Kit's modules load only once the app runs."""

    def __init__(self, app: Any, job: dict[str, Any]) -> None:
        self._app, self._labelled, self._shape = app, job["labelled"], tuple(job["size"][::-1])
        self._replicator, self._sdf = import_module("omni.replicator.core"), import_module("pxr.Sdf")
        self._context = import_module("omni.usd").get_context()
        self._replicator.orchestrator.set_capture_on_play(False)  # With it on, arrays come back empty.
        self._context.open_stage(job["stage"])
        app.update()
        self._wait_for_assets()
        self._stage = self._context.get_stage()
        camera = self._stage.GetPrimAtPath(job["camera"])
        if not camera:
            raise RuntimeError(f"Isaac Sim did not open {job['stage']}")
        app.reset_render_settings()
        for key, value in _SETTINGS.items():
            import_module("carb.settings").get_settings().set(key, value)
        self._product = self._replicator.create.render_product(job["camera"], resolution=tuple(job["size"]))
        if camera.HasAttribute("omni:sensor:tickRate"):
            camera.GetAttribute("omni:sensor:tickRate").Set(0)
        self._annotators = [self._replicator.annotators.get(name, init_params=it) for name, it in _ANNOTATORS.items()]
        for annotator in self._annotators:
            annotator.attach(self._product)

    def _wait_for_assets(self) -> None:
        self._app.update()
        while self._context.get_stage_loading_status()[2] or self._context.get_stage_streaming_status():
            self._app.update()
        self._app.update()

    def _copy_in(self, scene: Path) -> None:
        layer = self._sdf.Layer.OpenAsAnonymous(str(scene))
        if not layer:
            raise RuntimeError(f"{scene} is missing or damaged")
        paths: list[Any] = []
        layer.Traverse(self._sdf.Path.absoluteRootPath, paths.append)
        for path in paths:
            if path.IsPrimPropertyPath():
                self._stage.GetAttributeAtPath(path).Set(layer.GetAttributeAtPath(path).default)

    def _read(self) -> dict[str, Any] | None:
        rgb, depth, segments = (annotator.get_data() for annotator in self._annotators)
        arrays = [np.asarray(it) for it in (rgb, depth, segments.get("data") if isinstance(segments, dict) else None)]
        shapes = ", ".join(f"{array.dtype} {array.shape}" for array in arrays)
        if any(array.shape[:2] != self._shape for array in arrays):
            print(f"No frame of {self._shape} yet: {shapes}", flush=True)
            return None
        rgb, depth, ids = arrays
        table, labels = segments["info"]["idToLabels"], np.zeros(self._shape, np.uint16)
        for key, path in table.items():  # Ids may change from frame to frame.
            if path in self._labelled:
                labels[ids.reshape(self._shape) == int(key)] = 1 + self._labelled.index(path)
        return {
            "rgb": rgb[..., :3],
            "depth": depth.reshape(self._shape),
            "labels": labels,
            "layout": f"{shapes}; {' and '.join(sorted({type(key).__name__ for key in table}))} ids",
            "peak_megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        }

    def capture(self, scene: Path, subframes: int) -> dict[str, Any]:
        self._product.hydra_texture.set_updates_enabled(True)
        self._copy_in(scene)
        self._wait_for_assets()
        for _ in range(_STEPS_FOR_A_FRAME):
            self._replicator.orchestrator.step(rt_subframes=subframes, delta_time=0.0)
            if answer := self._read():
                return answer
        raise RuntimeError(f"Replicator gave no frame in {_STEPS_FOR_A_FRAME} steps")

    def rest(self) -> None:
        """An idle product would go on rendering."""
        self._product.hydra_texture.set_updates_enabled(False)

    def close(self) -> None:
        self._replicator.orchestrator.wait_until_complete()
        for annotator in self._annotators:
            annotator.detach()
        self._product.destroy()
        self._app.close()


def serve(job: dict[str, Any]) -> None:
    requests = listen()
    studio = Studio(start_app(job), job)
    while True:
        try:
            request = requests.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            studio.rest()
            continue
        if request is None:
            return studio.close()
        scene = Path(request["scene"])
        partial = scene.with_suffix(".partial.npz")
        np.savez(partial, **studio.capture(scene, request["subframes"]))
        partial.replace(scene.with_suffix(".npz"))


def main() -> None:
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        print(f"usage: ISAAC_PYTHON {sys.argv[0]} JOB.json\n\n{__doc__}")
        sys.exit(0 if {"-h", "--help"} & set(sys.argv) else 2)
    try:
        serve(json.loads(Path(sys.argv.pop()).read_text()))  # Popped, since Kit reads the arguments too.
    except Exception:
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)  # Closing the app would end the process with status 0.


if __name__ == "__main__":
    main()

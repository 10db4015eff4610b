"""A strict fake of Isaac Sim, written from its documented behaviour. It proves nothing about RTX rendering.

Each known fault of Replicator appears unless the worker applies its remedy. The environment decides the rest:

- FAKE_ISAAC_RELEASE: 5 or 6. They differ in defaults and array types, and take opposite sides wherever the sources
  disagree.
- FAKE_ISAAC_FAULT: `name,first,count` forces that fault on so many steps, counted over all processes.
- FAKE_ISAAC_PEERS: start-up lasts until that many apps have started, or for a minute.
- FAKE_ISAAC_EVENTS: a file that gets a line for each start, step, pause and close. That of a step has its cost: the
  pixels that have been drawn since the step before, once for each subframe and each update of the app.
"""

import math
import os
import signal
import sys
import time
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np

if os.environ.get("OMNI_KIT_ACCEPT_EULA") != "YES":
    input("Do you accept the EULA? (Yes/No):")
    sys.exit("The licence's question got an answer that the user did not give.")

IS_RELEASE_5 = os.environ["FAKE_ISAAC_RELEASE"] == "5"
EVENT_LOG = Path(os.environ["FAKE_ISAAC_EVENTS"])
DLSS = 3
DEFAULT_LAUNCH_CONFIG = {
    "headless": True,
    "renderer": "RaytracedLighting" if IS_RELEASE_5 else "RealTimePathTracing",
    "anti_aliasing": DLSS,
    "multi_gpu": True,
    "active_gpu": None,
    "physics_gpu": 0,
    "disable_viewport_updates": False,
    "extra_args": [],
    "enable_crashreporter": True,
}
UPDATES_TO_STREAM_A_TEXTURE = 4
VIEWPORT_PIXELS = 1280 * 720


def log_event(event):
    with EVENT_LOG.open("a") as file:
        file.write(f"{event}\n")


def wait_for_peers():
    peers = int(os.environ.get("FAKE_ISAAC_PEERS", "1"))
    deadline = time.monotonic() + 60
    while EVENT_LOG.read_text().count("start gpu=") < peers and time.monotonic() < deadline:
        time.sleep(0.1)


def injected_fault(step_number):
    name, first, count = os.environ.get("FAKE_ISAAC_FAULT", "none,0,0").split(",")
    is_affected = int(first) <= step_number < int(first) + int(count)
    return name if is_affected else None


def register_module(name, **members):
    module = ModuleType(name)
    vars(module).update(members, __path__=[])
    sys.modules[name] = module


class Annotator:
    def __init__(self, app, name, init_params):
        assert name in ("rgb", "distance_to_image_plane", "instance_segmentation_fast"), name
        assert ("segmentation" in name) == (init_params == {"colorize": False})
        self.app = app
        self.name = name
        self.product = None

    def attach(self, product):
        self.product = product

    def detach(self):
        self.product = None

    def get_data(self):
        assert self.product is self.app.product
        if self.app.frame:
            return self.app.frame[self.name]
        return None if IS_RELEASE_5 else np.zeros(0)


class SimulationApp:
    def __init__(self, launch_config):
        assert not sys.argv[1:], "Kit would read these"
        assert not {"pxr", "omni", "carb", "perception"} & set(sys.modules), "imported before the app"
        assert set(launch_config) <= set(DEFAULT_LAUNCH_CONFIG), "a misspelt key"
        self.launch_config = DEFAULT_LAUNCH_CONFIG | launch_config
        assert self.launch_config["headless"]
        assert self.launch_config["renderer"] in (DEFAULT_LAUNCH_CONFIG["renderer"], "PathTracing")

        self.settings = dict(argument.removeprefix("--").split("=") for argument in self.launch_config["extra_args"])
        self.stage = None
        self.product = None
        self.frame = None
        self.accumulated_radiance = None
        self.capture_on_play = True
        self.updates_enabled = True
        self.streaming_updates_left = 0
        self.step_count = 0
        self.drawn_pixels = 0
        self.leaked_arrays = []
        self.rng = np.random.default_rng(0)

        for missing_package in ("torch", "mujoco", "trimesh", "scipy"):
            sys.modules[missing_package] = None  # Importing it then fails.
        self.register_kit_modules()
        log_event(f"start gpu={self.chosen_card()} pid={os.getpid()}")
        wait_for_peers()

    def chosen_card(self):
        """As nvidia-smi numbers it. CUDA has that order only on request, and Vulkan has one of its own."""
        assert self.launch_config["active_gpu"] is None, "it counts in Vulkan's order"
        assert os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
        cuda_index, comma, _ = self.settings["/renderer/multiGpu/activeCudaGpus"].partition(",")
        assert comma, "Kit would read a number, where it wants a list"
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        return visible.split(",")[int(cuda_index)] if visible else cuda_index

    def register_kit_modules(self):
        context = SimpleNamespace(
            open_stage=self.open_stage,
            get_stage=lambda: self.stage,
            get_stage_loading_status=lambda: ("", 0, 0),
            get_stage_streaming_status=lambda: self.streaming_updates_left > 0,
        )
        orchestrator = SimpleNamespace(
            set_capture_on_play=self.set_capture_on_play, step=self.step, wait_until_complete=lambda: None
        )
        for package in ("omni", "omni.replicator", "carb"):
            register_module(package)
        register_module("omni.usd", get_context=lambda: context)
        register_module("carb.settings", get_settings=lambda: SimpleNamespace(set=self.settings.__setitem__))
        register_module(
            "omni.replicator.core",
            orchestrator=orchestrator,
            create=SimpleNamespace(render_product=self.create_render_product, render_product_tiled=self.create_tiles),
            annotators=SimpleNamespace(get=lambda name, init_params=None: Annotator(self, name, init_params)),
        )

    def set_capture_on_play(self, value):
        self.capture_on_play = value

    def open_stage(self, path):
        from pxr import Tf, Usd

        self.stage = Usd.Stage.Open(path)
        self.listener = Tf.Notice.Register(Usd.Notice.ObjectsChanged, self.on_stage_changed, self.stage)

    def count_prims(self):
        return len(list(self.stage.Traverse()))

    def on_stage_changed(self, notice, stage):
        if any(path.name == "inputs:file" for path in notice.GetChangedInfoOnlyPaths()):
            self.streaming_updates_left = UPDATES_TO_STREAM_A_TEXTURE

    def update(self):
        self.streaming_updates_left -= 1
        self.count_pixels(subframes=1)

    def count_pixels(self, subframes):
        if self.product is not None and self.updates_enabled:
            self.drawn_pixels += subframes * math.prod(self.resolution)
        if not self.launch_config["disable_viewport_updates"]:
            self.drawn_pixels += subframes * VIEWPORT_PIXELS

    def reset_render_settings(self):
        self.settings = {key: value for key, value in self.settings.items() if not key.startswith("/rtx")}

    def create_render_product(self, camera, resolution):
        return self.create_tiles([camera], resolution)

    def create_tiles(self, cameras, tile_resolution):
        assert self.product is None, "products leak"
        assert all(isinstance(camera, str) for camera in cameras)
        self.initial_prim_count = self.count_prims()
        self.camera_paths = cameras
        self.tile_resolution = tile_resolution
        self.columns = math.ceil(math.sqrt(len(cameras)))
        rows = math.ceil(len(cameras) / self.columns)
        self.resolution = (self.columns * tile_resolution[0], rows * tile_resolution[1])
        hydra_texture = SimpleNamespace(set_updates_enabled=self.set_updates_enabled)
        self.product = SimpleNamespace(hydra_texture=hydra_texture, destroy=self.destroy_render_product)
        return self.product

    def destroy_render_product(self):
        self.product = None

    def set_updates_enabled(self, value):
        self.updates_enabled = value
        if not value:
            log_event("pause")

    def step(self, rt_subframes=-1, pause_timeline=True, delta_time=None):
        self.fault = injected_fault(EVENT_LOG.read_text().count("step"))
        self.count_pixels(rt_subframes)
        log_event(f"step pixels={self.drawn_pixels}")
        self.drawn_pixels = 0
        self.step_count += 1
        assert delta_time == 0
        assert self.count_prims() == self.initial_prim_count, "prims leak"

        too_small_for_dlss = self.launch_config["anti_aliasing"] == DLSS and min(self.resolution) < 300
        if self.fault == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fault == "hang" or too_small_for_dlss:
            time.sleep(600)
        if self.fault == "leak":
            self.leaked_arrays.append(np.ones(5_000_000))

        is_throttled = self.settings.get("/exts/isaacsim.core.throttling/enable_async") != "false"
        skips_frame = self.fault == "lag" or (is_throttled and self.step_count % 2 == 1)
        if self.fault == "empty arrays" or self.capture_on_play or self.step_count == 1:
            self.frame = None
        elif self.updates_enabled and not skips_frame:
            self.frame = self.render(rt_subframes)

    def render(self, subframes):
        """Returns each annotator's data, by its name."""
        import usd_raster

        has_textures = self.streaming_updates_left <= 0 and subframes >= 2 and self.fault != "no textures"
        shift_pixels = 1 if self.fault == "shift" else 0
        cameras = self.camera_paths[::-1] if self.fault == "tile order" else self.camera_paths
        image = usd_raster.draw(self.stage, cameras, self.tile_resolution, self.columns, has_textures, shift_pixels)
        # The order matters, since all three draw from one random generator.
        return {
            "rgb": self.rgb_data(image.radiance, subframes),
            "distance_to_image_plane": self.depth_data(image.depth),
            "instance_segmentation_fast": self.segmentation_data(image.label_indices, image.labels),
        }

    def rgb_data(self, radiance, subframes):
        if self.accumulated_radiance is not None:
            ghost_weight = (0.93 if self.fault == "ghosts" else 0.5) ** subframes
            radiance = radiance + ghost_weight * (self.accumulated_radiance - radiance)
        self.accumulated_radiance = radiance

        exposure = 0.2 if self.fault == "dim" else 1
        rgb = (radiance * exposure).clip(0, 1) ** (1 / 2.2) * 255
        has_black_tiles = IS_RELEASE_5 and len(self.camera_paths) > 1
        if self.fault == "black" or has_black_tiles or self.settings.get("/app/settings/loadUserConfig") != "false":
            rgb[:] = 0
        if self.settings.get("/rtx/dldenoiser/responsiveDenoising") is not False:
            is_speckle = self.rng.random(rgb.shape[:2]) < 0.1
            rgb[is_speckle] = 255
        alpha = np.full(rgb.shape[:2], 255)
        return np.dstack([rgb.round(), alpha]).astype(np.uint8)

    def depth_data(self, depth):
        if self.fault == "noisy depth" or self.launch_config["anti_aliasing"]:
            depth = depth * self.rng.normal(1, 0.05, depth.shape)
        if IS_RELEASE_5:
            depth = np.where(np.isinf(depth), 0, depth)[..., None]
        return depth.astype(np.float32)

    def segmentation_data(self, label_indices, labels):
        if self.fault == "empty masks" or (self.launch_config["multi_gpu"] and self.step_count % 2 == 1):
            label_indices = np.zeros_like(label_indices)
        ids = self.rng.permutation(len(labels) + 50)[: len(labels)].astype(np.uint32)  # They change on every frame.
        key_type = str if IS_RELEASE_5 else int
        labels_by_id = {key_type(label_id): label for label_id, label in zip(ids, labels, strict=True)}
        id_image = ids[label_indices]
        if IS_RELEASE_5:
            id_image = id_image[..., None]
        return {"data": id_image, "info": {"idToLabels": labels_by_id}}

    def close(self):
        assert self.product is None
        log_event("close")
        os._exit(0)

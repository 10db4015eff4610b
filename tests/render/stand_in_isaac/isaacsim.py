"""A strict stand-in for Isaac Sim, from its documented behaviour. It is not Isaac Sim, and proves nothing about RTX.

Each known fault appears unless its remedy is applied. The environment decides the rest:

- STAND_IN_RELEASE: 5 or 6. They differ in signatures, and take opposite sides wherever the sources disagree.
- STAND_IN_FAULT: `name,first,count` forces that fault on so many steps, counted over all processes.
- STAND_IN_EVENTS: a file that gets a line for each start, step and close.
"""

import os
import sys
import time
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np

if os.environ.get("OMNI_KIT_ACCEPT_EULA") != "YES":
    input("Do you accept the EULA? (Yes/No):")
    sys.exit("The licence's question got an answer that the user did not give.")

OLD = os.environ["STAND_IN_RELEASE"] == "5"
EVENTS = Path(os.environ["STAND_IN_EVENTS"])
FAULT, FIRST, COUNT = os.environ.get("STAND_IN_FAULT", "none,0,0").split(",")
LAUNCH = {
    "headless": True,
    "renderer": "RaytracedLighting" if OLD else "RealTimePathTracing",
    "anti_aliasing": 3,
    "multi_gpu": True,
    "active_gpu": None,
    "extra_args": [],
    "enable_crashreporter": True,
}


def record(event):
    with EVENTS.open("a") as file:
        file.write(f"{event}\n")


def provide(name, **members):
    sys.modules[name] = ModuleType(name)
    vars(sys.modules[name]).update(members, __path__=[])


class Annotator:
    def __init__(self, app, name, init_params):
        assert name in ("rgb", "distance_to_image_plane", "instance_segmentation_fast"), name
        assert ("segmentation" in name) == (init_params == {"colorize": False})
        self.app, self.name, self.product = app, name, None

    def attach(self, product):
        self.product = product

    def detach(self):
        self.product = None

    def get_data(self):
        assert self.product is self.app.product
        return self.app.frame[self.name] if self.app.frame else None if OLD else np.zeros(0)


class SimulationApp:
    def __init__(self, launch_config):
        assert not sys.argv[1:], "Kit would read these"
        assert not {"pxr", "omni", "carb", "perception"} & set(sys.modules), "imported before the app"
        assert set(launch_config) <= set(LAUNCH), "a misspelt key"
        self.launch = LAUNCH | launch_config
        assert self.launch["headless"]
        assert self.launch["renderer"] in (LAUNCH["renderer"], "PathTracing")
        self.settings = dict(argument.removeprefix("--").split("=") for argument in self.launch["extra_args"])
        self.stage = self.product = self.frame = self.light = None
        self.capture_on_play, self.rendering, self.streaming, self.steps, self.leaked = True, True, 0, 0, []
        self.rng = np.random.default_rng(0)
        sys.modules.update(dict.fromkeys(("torch", "mujoco", "trimesh", "scipy")))
        context = SimpleNamespace(
            open_stage=self.open_stage,
            get_stage=lambda: self.stage,
            get_stage_loading_status=lambda: ("", 0, 0),
            get_stage_streaming_status=lambda: self.streaming > 0,
        )
        orchestrator = SimpleNamespace(
            set_capture_on_play=lambda value: setattr(self, "capture_on_play", value),
            step=self.step,
            wait_until_complete=lambda: None,
        )
        for package in ("omni", "omni.replicator", "carb"):
            provide(package)
        provide("omni.usd", get_context=lambda: context)
        provide("carb.settings", get_settings=lambda: SimpleNamespace(set=self.settings.__setitem__))
        provide(
            "omni.replicator.core",
            orchestrator=orchestrator,
            create=SimpleNamespace(render_product=self.render_product),
            annotators=SimpleNamespace(get=lambda name, init_params=None: Annotator(self, name, init_params)),
        )
        record(f"start gpu={self.launch['active_gpu']} pid={os.getpid()}")

    def open_stage(self, path):
        from pxr import Tf, Usd

        self.stage = Usd.Stage.Open(path)
        self.listener = Tf.Notice.Register(Usd.Notice.ObjectsChanged, self.changed, self.stage)
        self.prims = len(list(self.stage.Traverse()))

    def changed(self, notice, _):
        if any(path.name == "inputs:file" for path in notice.GetChangedInfoOnlyPaths()):
            self.streaming = 4

    def update(self):
        self.streaming -= 1

    def reset_render_settings(self):
        self.settings = {key: value for key, value in self.settings.items() if not key.startswith("/rtx")}

    def render_product(self, camera, resolution):
        assert self.product is None, "products leak"
        self.camera, self.size = camera, resolution

        def set_updates_enabled(value):
            self.rendering = value
            if not value:
                record("rest")

        texture = SimpleNamespace(set_updates_enabled=set_updates_enabled)
        self.product = SimpleNamespace(hydra_texture=texture, destroy=lambda: setattr(self, "product", None))
        return self.product

    def step(self, rt_subframes=-1, pause_timeline=True, delta_time=None):
        number = EVENTS.read_text().count("step")
        record("step")
        self.fault = FAULT if 0 <= number - int(FIRST) < int(COUNT) else None
        self.steps += 1
        assert delta_time == 0
        assert len(list(self.stage.Traverse())) == self.prims, "prims leak"
        if self.fault == "crash":
            os.kill(os.getpid(), 9)
        if self.fault == "hang" or (self.launch["anti_aliasing"] == 3 and min(self.size) < 300):
            time.sleep(600)
        if self.fault == "leak":
            self.leaked.append(np.ones(5_000_000))
        throttled = self.settings.get("/exts/isaacsim.core.throttling/enable_async") != "false"
        if self.fault == "empty arrays" or self.capture_on_play or self.steps == 1:
            self.frame = None
        elif self.rendering and self.fault != "lag" and not (throttled and self.steps % 2):
            self.frame = self.render(rt_subframes)

    def render(self, subframes):
        import usd_raster

        textures = self.streaming <= 0 and subframes >= 2 and self.fault != "no textures"
        light, depth, ids, paths = usd_raster.draw(self.stage, self.camera, *self.size, textures, self.fault == "shift")
        ghost = (0.93 if self.fault == "ghosts" else 0.5) ** subframes
        self.light = light if self.light is None else light + ghost * (self.light - light)
        rgb = (self.light * (0.2 if self.fault == "dim" else 1)).clip(0, 1) ** (1 / 2.2) * 255
        if self.fault == "black" or self.settings.get("/app/settings/loadUserConfig") != "false":
            rgb[:] = 0
        if self.settings.get("/rtx/dldenoiser/responsiveDenoising") is not False:
            rgb[self.rng.random(depth.shape) < 0.1] = 255
        if self.fault == "noisy depth" or self.launch["anti_aliasing"]:
            depth *= self.rng.normal(1, 0.05, depth.shape)
        if self.fault == "empty masks" or (self.launch["multi_gpu"] and self.steps % 2):
            ids[:] = 0
        numbers = self.rng.permutation(50)[: len(paths)].astype(np.uint32)
        table = {(str if OLD else int)(number): path for number, path in zip(numbers, paths, strict=True)}
        shape = (*depth.shape, 1) if OLD else depth.shape
        depth = np.where(np.isinf(depth) & OLD, 0, depth)
        return {
            "rgb": np.dstack([rgb.round(), np.full(ids.shape, 255)]).astype(np.uint8),
            "distance_to_image_plane": depth.astype(np.float32).reshape(shape),
            "instance_segmentation_fast": {"data": numbers[ids].reshape(shape), "info": {"idToLabels": table}},
        }

    def close(self):
        assert self.product is None
        record("close")
        os._exit(0)

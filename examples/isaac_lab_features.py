"""Steps Isaac Lab's camera cartpole, with a frozen encoder's features as the policy's observation.

It is written for Isaac Lab 2.x, and has never been run. Isaac Lab's environment does not need sim2real-perception:

    sim2real export runs/dann/best.ckpt --features
    ./isaaclab.sh -p examples/isaac_lab_features.py runs/dann/features.pt --headless
"""

import argparse

from isaaclab.app import AppLauncher

parser = argparse.ArgumentParser(description="A frozen encoder's features as an Isaac Lab observation term.")
parser.add_argument("features", help="the features.pt that `sim2real export --features` wrote")
parser.add_argument("--num_envs", type=int, default=16)
parser.add_argument("--steps", type=int, default=100)
AppLauncher.add_app_launcher_args(parser)
options = parser.parse_args()
options.enable_cameras = True
app = AppLauncher(options).app

# The rest of Isaac Lab can be imported only once the app runs.
import torch
from isaaclab.envs import ManagerBasedEnv, ManagerBasedRLEnv, mdp
from isaaclab.managers import ManagerTermBase, ObservationTermCfg, SceneEntityCfg
from isaaclab_tasks.manager_based.classic.cartpole.cartpole_camera_env_cfg import CartpoleRGBCameraEnvCfg


class EncoderFeatures(ManagerTermBase):
    """An observation term: a camera's raw images (N, H, W, 3 or 4) uint8, to features (N, D)."""

    def __init__(self, cfg: ObservationTermCfg, env: ManagerBasedEnv) -> None:
        super().__init__(cfg, env)
        self.encoder = torch.jit.load(cfg.params["path"], map_location=env.device)

    def __call__(self, env: ManagerBasedEnv, path: str, sensor_cfg: SceneEntityCfg) -> torch.Tensor:
        return self.encoder(mdp.image(env, sensor_cfg, data_type="rgb", normalize=False))


def main() -> None:
    env_cfg = CartpoleRGBCameraEnvCfg()
    env_cfg.scene.num_envs = options.num_envs
    env_cfg.sim.device = options.device
    params = {"path": options.features, "sensor_cfg": SceneEntityCfg("tiled_camera")}
    env_cfg.observations.policy.image = ObservationTermCfg(func=EncoderFeatures, params=params)

    env = ManagerBasedRLEnv(cfg=env_cfg)
    observations, _ = env.reset()
    for _ in range(options.steps):
        actions = torch.randn_like(env.action_manager.action)  # Your policy goes here.
        observations, *_ = env.step(actions)
    print("Features:", tuple(observations["policy"].shape))
    env.close()


if __name__ == "__main__":
    main()
    app.close()

"""Trains mjlab's cube lifting with PPO, on a frozen encoder's features in place of the wrist camera's pixels.

Run it in mjlab's own environment, which does not need sim2real-perception:

    sim2real export runs/dann/best.ckpt --features
    python examples/mjlab_features.py runs/dann/features.pt --num-envs 1024 --iterations 3000
"""

import argparse
from dataclasses import asdict

import torch
from mjlab.envs import ManagerBasedRlEnv
from mjlab.managers import ObservationTermCfg
from mjlab.rl import MjlabOnPolicyRunner, RslRlVecEnvWrapper
from mjlab.tasks.registry import load_env_cfg, load_rl_cfg

CAMERA = "camera_d405"


class EncoderFeatures:
    """An observation term: a camera's raw images (N, H, W, 3) uint8, to features (N, D)."""

    def __init__(self, cfg: ObservationTermCfg, env: ManagerBasedRlEnv) -> None:
        self.encoder = torch.jit.load(cfg.params["path"], map_location=env.device)

    def __call__(self, env: ManagerBasedRlEnv, path: str, sensor_name: str) -> torch.Tensor:
        return self.encoder(env.scene[sensor_name].data.rgb)


def main() -> None:
    parser = argparse.ArgumentParser(description="PPO in mjlab, on a frozen encoder's features.")
    parser.add_argument("features", help="the features.pt that `sim2real export --features` wrote")
    parser.add_argument("--num-envs", type=int, default=4)
    parser.add_argument("--iterations", type=int, default=2)
    parser.add_argument("--image-size", type=int, nargs=2, default=(128, 96), metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--log-dir", default="runs/mjlab")
    options = parser.parse_args()
    device = "cuda:0" if torch.cuda.is_available() else "cpu"

    env_cfg = load_env_cfg("Mjlab-Lift-Cube-Yam-Rgb")
    env_cfg.scene.num_envs = options.num_envs
    camera = next(sensor for sensor in env_cfg.scene.sensors if sensor.name == CAMERA)
    camera.width, camera.height = options.image_size
    term = ObservationTermCfg(func=EncoderFeatures, params={"path": options.features, "sensor_name": CAMERA})
    env_cfg.observations["camera"].terms = {"features": term}

    # Features are a vector, so the MLPs of the task without a camera fit. The critic keeps the true state.
    agent_cfg = load_rl_cfg("Mjlab-Lift-Cube-Yam")
    agent_cfg.obs_groups = {"actor": ("actor", "camera"), "critic": ("critic",)}
    agent_cfg.logger = "tensorboard"

    env = RslRlVecEnvWrapper(ManagerBasedRlEnv(env_cfg, device), agent_cfg.clip_actions)
    print("Features:", tuple(env.get_observations()["camera"].shape))
    MjlabOnPolicyRunner(env, asdict(agent_cfg), options.log_dir, device).learn(options.iterations)
    env.close()


if __name__ == "__main__":
    main()

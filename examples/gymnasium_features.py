"""A plain Gymnasium loop, in which a frozen encoder turns each batch of camera images into features.

Give it a trained encoder of either kind:

    python examples/gymnasium_features.py runs/dann/best.ckpt
"""

import argparse

import gymnasium
import numpy as np
import torch

import perception


def observe(encoder: torch.nn.Module, observations: dict[str, np.ndarray]) -> torch.Tensor:
    """The observation term: features (N, D) of the images (N, H, W, 3) uint8, followed by the proprioception."""
    features = encoder(observations["images"])
    return torch.cat([features, torch.from_numpy(observations["proprioception"])], dim=1)


def main() -> None:
    parser = argparse.ArgumentParser(description="A Gymnasium loop on a frozen encoder's features.")
    parser.add_argument("checkpoint", help="an encoder's best.ckpt")
    parser.add_argument("--num-envs", type=int, default=4)
    parser.add_argument("--steps", type=int, default=50)
    options = parser.parse_args()

    encoder = perception.load_encoder(options.checkpoint)
    env = gymnasium.make_vec("perception.policy.gym:sim2real/Reach-v1", options.num_envs, observation="pixels")
    inputs = observe(encoder, env.reset(seed=0)[0])
    num_actions = len(env.single_action_space.sample())
    policy = torch.nn.Sequential(torch.nn.Linear(inputs.shape[1], num_actions), torch.nn.Tanh())  # Yours goes here.

    returns = np.zeros(env.num_envs)
    for _ in range(options.steps):
        with torch.no_grad():
            actions = policy(inputs)
        observations, rewards, *_ = env.step(actions.numpy())
        inputs = observe(encoder, observations)
        returns += rewards
    print(f"Observations: {tuple(inputs.shape)}. Mean return of an untrained policy: {returns.mean():.2f}")
    env.close()


if __name__ == "__main__":
    main()

"""PyBullet behind the `Physics` interface, as a second opinion on a policy that was trained in MuJoCo."""

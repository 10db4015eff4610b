"""Visual sim-to-real transfer: domain-randomized rendering, domain adaptation, pose estimation and policy learning."""

__version__ = "0.1.0"

"""Trains an encoder on renders and adapts it to unlabelled photos."""

from perception.adapt.contrastive import Contrastive
from perception.adapt.coral import CORAL
from perception.adapt.cyclegan import CycleGAN
from perception.adapt.dann import DANN
from perception.adapt.method import Method
from perception.adapt.mmd import MMD
from perception.adapt.pgd import PGD

__all__ = ["CORAL", "DANN", "MMD", "PGD", "Contrastive", "CycleGAN", "Method"]

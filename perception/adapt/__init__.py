"""Domain adaptation methods, one in each file, all behind the `Method` interface.

A config lists those exported here under `model.methods`. Cut-paste augmentation, pseudo-labelling and training on a few
labels are always present, and the `data` keys control them: see `schedule.py`.
"""

from perception.adapt.contrastive import Contrastive
from perception.adapt.coral import CORAL
from perception.adapt.cyclegan import CycleGAN
from perception.adapt.dann import DANN
from perception.adapt.maml import MAML
from perception.adapt.method import Method
from perception.adapt.mmd import MMD
from perception.adapt.pgd import PGD
from perception.adapt.progressive import Progressive

__all__ = ["CORAL", "DANN", "MAML", "MMD", "PGD", "Contrastive", "CycleGAN", "Method", "Progressive"]

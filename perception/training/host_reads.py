"""When training reads values back from its device. Each read makes a GPU wait, with its queue empty, for the host."""

from lightning import Trainer

_STEPS_BETWEEN_READS = 10  # As between Lightning's logs.


def is_read_due(trainer: Trainer, steps_done: int) -> bool:
    """Whether the loss may be looked at after that many steps. On a CPU, that costs nothing."""
    is_last_step = steps_done == trainer.max_steps
    return runs_on_cpu(trainer) or is_last_step or steps_done % _STEPS_BETWEEN_READS == 0


def runs_on_cpu(trainer: Trainer) -> bool:
    return trainer.strategy.root_device.type == "cpu"

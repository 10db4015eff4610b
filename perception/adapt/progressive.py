"""Progressive networks, as Rusu et al. (2017) use them to go from simulation to a robot."""

from perception.adapt.method import Method
from perception.data.config import DataConfig
from perception.encoder.loading import Encoder
from perception.encoder.pose import PoseEncoder
from perception.errors import UserError, require
from perception.formats.visuomotor_spec import VisuomotorSpec


class Progressive(Method):
    """Freezes the pose encoder of `model.start_from`, and trains a narrow second column that reads its features.

    Args:
        width: The new column's channels at its finest stride.
    """

    uses_photos = False
    aligns = False

    def __init__(self, width: int = 32) -> None:
        super().__init__(weight=1.0, warm_up=0.0)
        require(width >= 1, f"Progressive's width is {width}. It must be at least 1.")
        self.width = width

    def extend(self, encoder: Encoder) -> None:
        if not isinstance(encoder, PoseEncoder):
            raise UserError("Progressive is for pose encoders. Leave it out.")
        if encoder.column is None:
            encoder.add_column(self.width)

    def check_data(self, data: DataConfig, spec: VisuomotorSpec | None) -> None:
        require(data.labelled or data.real, "Progressive learns from real images. Give data.labelled or data.real.")

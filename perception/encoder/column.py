"""The second column of a progressive network, which corrects a frozen pose encoder's feature map."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional


class Column(nn.Module):
    """Each stage also reads the frozen backbone's map of its own stride, through a lateral connection.

    Its output starts at zero, so that the whole network starts as the frozen one.

    Args:
        in_channels: Of the image.
        frozen_channels: Of the frozen backbone's maps at strides 4, 8 and 16.
        out_channels: Of the frozen decoder's map.
        width: Of the first stage. The others have twice as many.
    """

    def __init__(self, in_channels: int, frozen_channels: Sequence[int], out_channels: int, width: int) -> None:
        super().__init__()
        self.width = width
        widths = [width, 2 * width, 2 * width]
        self.stem = nn.Sequential(nn.Conv2d(in_channels, width, 3, 2, 1), nn.ReLU())
        self.stages = nn.ModuleList(
            nn.Conv2d(a, b, 3, 2, 1) for a, b in zip([width, *widths[:-1]], widths, strict=True)
        )
        self.laterals = nn.ModuleList(nn.Conv2d(a, b, 1) for a, b in zip(frozen_channels, widths, strict=True))
        self.norms = nn.ModuleList(nn.BatchNorm2d(channels) for channels in widths)
        self.merges = nn.ModuleList(nn.Conv2d(channels, out_channels, 1) for channels in widths)
        self.output = nn.Conv2d(out_channels, out_channels, 3, padding=1)
        for weight in self.output.parameters():
            nn.init.zeros_(weight)

    def forward(self, images: Tensor, frozen_maps: Sequence[Tensor], frozen_output: Tensor) -> Tensor:
        """Returns what to add to `frozen_output` (B, out_channels, H/4, W/4)."""
        features = self.stem(images)
        merged = frozen_output
        for index, frozen in enumerate(frozen_maps):
            features = functional.relu(self.norms[index](self.stages[index](features) + self.laterals[index](frozen)))
            merged = merged + functional.interpolate(self.merges[index](features), merged.shape[2:])
        return self.output(functional.relu(merged))

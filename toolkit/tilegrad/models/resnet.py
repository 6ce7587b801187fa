"""ResNet v1.5, with torchvision's names: a bottleneck takes its stride in the 3x3 convolution."""

from __future__ import annotations

from pydantic import field_validator

from tilegrad.files.schema import Count
from tilegrad.graph import Tensor
from tilegrad.models.network import Config, Network
from tilegrad.ops.reductions.pooling import global_average_pool, max_pool

_BLOCKS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}


class ResNet(Config):
    depth: Count = 18
    image: Count = 224
    channels: Count = 3
    width: Count = 64
    classes: Count = 1000

    @field_validator("depth")
    @classmethod
    def _published_depth(cls, depth: int) -> int:
        if depth not in _BLOCKS:
            raise ValueError(f"there is no ResNet-{depth}. Choose from: {', '.join(map(str, _BLOCKS))}.")
        return depth

    def forward(self, net: Network) -> Tensor:
        x = net.input("input", ("batch", self.channels, self.image, self.image))
        x = net.activate("relu", net.batch_norm("bn1", net.conv("conv1", x, self.width, 7, stride=2)))
        x = max_pool(net.node("maxpool", "MaxPool"), x, 3, stride=2, padding=1)
        for stage, blocks in enumerate(_BLOCKS[self.depth]):
            for block in range(blocks):
                stride = 2 if stage and not block else 1
                x = self._block(net, f"layer{stage + 1}.{block}", x, self.width << stage, stride)
        x = global_average_pool(net.node("avgpool", "GlobalAveragePool"), x)
        return net.linear("fc", net.node("flatten", "Flatten").reshape(x, x.shape[:2]), self.classes)

    def _block(self, net: Network, name: str, x: Tensor, width: int, stride: int) -> Tensor:
        basic, bottleneck = [(width, 3, stride), (width, 3, 1)], [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
        y = x
        for number, (channels, size, step) in enumerate(basic if self.depth < 50 else bottleneck, 1):
            if number > 1:
                y = net.activate(f"{name}.relu{number - 1}", y)
            y = net.batch_norm(f"{name}.bn{number}", net.conv(f"{name}.conv{number}", y, channels, size, step))
        if stride > 1 or x.shape[1] != y.shape[1]:
            x = net.batch_norm(f"{name}.downsample.1", net.conv(f"{name}.downsample.0", x, y.shape[1], 1, stride))
        return net.activate(f"{name}.relu", net.add(f"{name}.residual", y, x))

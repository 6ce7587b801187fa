"""A multilayer perceptron."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field

from tilegrad.files.schema import Count, Listed
from tilegrad.graph import Tensor
from tilegrad.models.network import MAX_LAYERS, Activation, Config, Network, Ratio


class Mlp(Config):
    features: Count = 784
    hidden: Annotated[Listed[Count], Field(max_length=MAX_LAYERS)] = Field(default=[256, 128])
    classes: Count = 10
    activation: Activation = "relu"
    dropout: Ratio = 0.0

    def forward(self, net: Network) -> Tensor:
        x = net.input("input", ("batch", self.features))
        for number, width in enumerate(self.hidden, 1):
            x = net.activate(f"act{number}", net.linear(f"fc{number}", x, width), self.activation)
            x = net.dropout(f"dropout{number}", x, self.dropout)
        return net.linear(f"fc{len(self.hidden) + 1}", x, self.classes)

"""Operator definitions, in folders by kind. Importing this package registers them all."""

import importlib
import pkgutil

from tilegrad.ops.core.builder import Builder
from tilegrad.ops.core.lowering import LOWERINGS, Call
from tilegrad.ops.core.operator import OPERATORS, Backward, Family, KernelCall, Operator, ViewOperator

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)

__all__ = ["LOWERINGS", "OPERATORS", "Backward", "Builder", "Call", "Family", "KernelCall", "Operator", "ViewOperator"]

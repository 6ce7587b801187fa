"""Fusion groups, tiles and tile dependencies."""

from tilegrad.tiler.pins import Pin, Strategy, Tuning
from tilegrad.tiler.records import Group, GroupStep, Tile, Tiling
from tilegrad.tiler.tiling import tile_graph

__all__ = ["Group", "GroupStep", "Pin", "Strategy", "Tile", "Tiling", "Tuning", "tile_graph"]

"""Candidate loop orders.

Each loop's trips are split into doublings, and an order is a sequence of all of them, innermost first. After `p` of
them, at *position* `p`, the tile has doubled `p` times. The candidates depend on no capacity or bandwidth, so a better
memory can only improve the best of them.
"""

from __future__ import annotations

import itertools
import random
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np

from tilegrad.cost.loops import Ints, LoopRole

_ORDERS = 192
_DEPTH = 64  # doublings of one role that are told apart
_REUSING_ROLES = (LoopRole.COLUMN, LoopRole.ROW, LoopRole.REDUCED)


@dataclass(frozen=True, slots=True)
class Orders:
    loops: Ints  # [order, position]: the loop that doubles next
    doublings: Ints  # [loop, order, position]: how often each has so far
    reach: Ints  # [slot, order, position]: the last position with the same tile of that slot


@cache
def _ranks() -> Ints:
    """[order, role, doubling]: its place in the order. Groups reuse nothing, so they come last."""
    sequences: list[list[LoopRole]] = []
    for first, second, third in itertools.permutations(_REUSING_ROLES):
        sequences += [[first] * _DEPTH + [second] * _DEPTH] * 2  # whole roles; twice, for both orders within a role
        sequences += [[first] * _DEPTH + [second, third] * _DEPTH, [first, second, third] * _DEPTH]
        for side in (2, 4, 6, 7):  # a square tile that stays put while the third role streams
            sequences.append([first, second] * side + [third] * _DEPTH)
    draw = random.Random(0).random  # the one method whose sequence Python keeps fixed
    while len(sequences) < _ORDERS:
        role, sequence = int(draw() * 3), []
        for _ in range(8):
            sequence += [_REUSING_ROLES[role]] * (1, 2, 2, 3, 3, 4, 5, 6, 8)[int(draw() * 9)]
            role = (role + 1 + int(draw() * 2)) % 3
        sequences.append(sequence)
    rest = bytes(role for role in LoopRole for _ in range(_DEPTH))
    padded = [np.frombuffer(bytes(each) + rest, np.uint8) for each in sequences]
    return np.array([[np.flatnonzero(each == role.value)[:_DEPTH] for role in LoopRole] for each in padded])


@lru_cache(maxsize=64)
def orders_of(roles: tuple[LoopRole, ...], depths: tuple[int, ...], indexing: tuple[tuple[bool, ...], ...]) -> Orders:
    """The orders of loops that double `depths` times. Within a role, every other order starts from the last loop."""
    owners = np.repeat(np.arange(len(depths)), depths)
    owner_roles = np.array(roles, np.intp)[owners]
    same_role = owner_roles[:, None] == owner_roles
    ranks = _ranks()
    keys = np.empty((len(ranks), len(owners)), np.intp)
    for parity, earlier in enumerate((np.triu(same_role, 1), np.tril(same_role, -1))):
        keys[parity::2] = ranks[parity::2, owner_roles, np.minimum(earlier.sum(axis=1), _DEPTH - 1)]
    loops = owners[keys.argsort(axis=1, kind="stable")]

    last = len(owners)
    doublings = np.zeros((len(depths), len(ranks), last + 1), np.intp)
    for loop in np.flatnonzero(depths):
        np.cumsum(loops == loop, axis=1, out=doublings[loop, :, 1:])
    reach = np.full((len(indexing), len(ranks), last + 1), last)
    reach[:, :, :last] = np.where(np.array(indexing, bool)[:, loops], np.arange(last), last)
    return Orders(loops, doublings, np.minimum.accumulate(reach[:, :, ::-1], axis=2)[:, :, ::-1])

"""Keys and names, without the differences that people do not mean."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable
from functools import cached_property

from tilegrad.errors import TilegradError, listing

_INVISIBLE = dict.fromkeys(map(ord, "\u00ad\u200b\u200c\u200d\u200e\u200f\u2060\ufeff"))


def fold(key: object) -> str:
    """In lower case, with an underscore for each run of spaces, hyphens and underscores.

    >>> fold(" Static Power")
    'static_power'
    """
    text = unicodedata.normalize("NFKC", str(key)).translate(_INVISIBLE)
    return re.sub(r"[\s_\u2010-\u2015-]+", "_", text.strip().casefold())


def squeeze(name: object) -> str:
    """Folded, and without underscores except between digits.

    >>> squeeze("ResNet-18"), squeeze("Conv 1 2")
    ('resnet18', 'conv1_2')
    """
    return re.sub(r"(?<!\d)_|_(?!\d)", "", fold(name))


class Spellings:
    """Known names, to be found however they are written.

    >>> models = Spellings(["gpt2", "resnet18"])
    >>> models.meant_by("GPT-2 "), models.meant_by("Llama")
    ('gpt2', 'Llama')
    """

    def __init__(self, names: Iterable[str]) -> None:
        self._names = dict.fromkeys(names)

    def meant_by(self, written: object) -> str:
        """The name that is meant, or else the text as it stands. An exact name comes before a like one."""
        text = str(written)
        if text in self._names:
            return text
        alike = self._by_squeezed.get(squeeze(text), [text])
        closest = [name for name in alike if name.strip() == text.strip()]
        closest = closest or [name for name in alike if fold(name) == fold(text)] or alike
        if len(closest) > 1:
            raise TilegradError(f"'{text}' could mean any of {listing(sorted(closest))}. Write one of them exactly.")
        return closest[0]

    @cached_property
    def _by_squeezed(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name in self._names:
            found.setdefault(squeeze(name), []).append(name)
        return found

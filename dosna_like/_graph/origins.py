"""What ranks call a source, so that they can tell whether they mean the same one."""

import hashlib
import weakref

from dosna_like.storage import Source, Volume


def digest(facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]


_names: dict[int, str] = {}
"""By the `id` of a volume, since a backend's volumes need not be hashable."""


def register(volume: Volume, name: str) -> None:
    """Note that all ranks know this volume by one name, and know no other by it."""
    if id(volume) not in _names:
        weakref.finalize(volume, _names.pop, id(volume), None)
    _names[id(volume)] = name


def name_of(source: Source) -> str:
    return _names.get(id(source), "")


def origin_of(source: Source) -> str:
    return source.origin() or name_of(source)

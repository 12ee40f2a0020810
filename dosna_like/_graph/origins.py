"""What ranks call a source, so that they can tell whether they mean the same one."""

import hashlib
import weakref

from dosna_like.storage import Source, Volume


def digest(facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]


_names = weakref.WeakKeyDictionary[Source, str]()


def register(volume: Volume, name: str) -> None:
    """Note that all ranks know this volume by one name, and know no other by it."""
    _names[volume] = name


def name_of(source: Source) -> str:
    return _names.get(source, "")


def origin_of(source: Source) -> str:
    return source.origin() or name_of(source)

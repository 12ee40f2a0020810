"""Telling a URL from a path, so that none becomes a local folder by mistake."""

import os
import re


def check_local(path: str) -> str:
    """Refuse a URL, also as `pathlib` shortens it, unless a folder such as `s3:` shows that it is a path."""
    scheme = re.match(r"[A-Za-z][\w+.:-]*:(?=/)", path)
    if scheme and not os.path.isdir(scheme[0]):
        raise ValueError(
            f"{path!r} is a URL, but only the files and folders of a mounted file system can be used; "
            "pass a path, and copy the data from or to that address with another tool"
        )
    return path

"""Telling a URL from a path, so that none becomes a local folder by mistake."""

import os
import re


def check_local(path: str) -> str:
    """Refuse a URL, also as `pathlib` shortens it, unless a folder such as `s3:` shows that it is a path."""
    scheme = re.match(r"[A-Za-z][\w+.:-]*:(?=/)", path)
    if scheme and not os.path.isdir(scheme[0]):
        raise ValueError(
            f"{path!r} is a URL, but only the files and folders of a mounted file system can be used, and "
            "Zarr at s3:// as text; pass a path, and copy the data from or to that address with another tool"
        )
    return path


def is_s3(path: object) -> bool:
    """A folder named `s3:` makes it a path."""
    return isinstance(path, str) and path.startswith("s3://") and not os.path.isdir("s3:")


def refuse_keys(*paths: object, endpoint_url: object = None) -> None:
    """Before a URL can become part of a message."""
    urls = (path for path in paths if isinstance(path, str))
    if "@" in str(endpoint_url) or any(re.match(r"(?i)(s3|https?)://[^/]*(@|:.*@)", url) for url in urls):
        raise ValueError("a URL cannot hold keys; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY instead")

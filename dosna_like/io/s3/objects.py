"""The objects under a prefix of an S3 bucket."""

import contextlib
import email.utils
import errno
import hashlib
import os
import re
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from dosna_like.base.threads import overlapped
from dosna_like.io.blobs import Blob, Blobs, FolderBlobs, check_local, is_s3, refuse_keys
from dosna_like.io.s3.client import Client, Denied, Refusal, client_for, pause
from dosna_like.storage import altered

TRIAL = ".trial-"
"""What the key of an object starts with that shows whether conditional writes work."""
_BUCKET = re.compile(r"[A-Za-z0-9][\w.-]{1,254}", re.ASCII)


class Hidden(Denied):
    """The server does not tell an absent object from one that may not be read."""


class Server(NamedTuple):
    """What users may say of a server, beside the AWS variables and files."""

    endpoint_url: str | None = None
    anonymous: bool = False

    def check_unused(self, path: str) -> None:
        if self != Server():
            raise ValueError(f"endpoint_url and anonymous are for s3:// URLs, unlike {path}")


def blobs_at(path: str, server: Server) -> Blobs:
    if is_s3(path):
        return S3Blobs(path, server)
    server.check_unused(path)
    return FolderBlobs(os.path.expanduser(check_local(path)))


class S3Blobs(Blobs):
    """It holds no keys, so it can be shown and pickled. Each process finds them for itself."""

    remote, in_flight = True, 24

    def __init__(self, url: str, server: Server) -> None:
        refuse_keys(url, endpoint_url=server.endpoint_url)
        self._bucket, *parts = url.removeprefix("s3://").rstrip("/").split("/")
        if not _BUCKET.fullmatch(self._bucket):
            raise ValueError(f"{url} does not start with a bucket's name, as s3://bucket/prefix does")
        self.url, self._prefix, self._server = f"s3://{self._bucket}", "", server
        self._connected: tuple[int, Client] | None = None
        vars(self).update(vars(self.at("/".join(parts))))

    def __reduce__(self) -> tuple[Any, ...]:
        return S3Blobs, (self.url, self._server)

    def at(self, key: str) -> Self:
        return altered(self, url=f"{self.url}/{key}", _prefix=f"{self._full(key)}/") if key else self

    def parent(self) -> "S3Blobs | None":
        return S3Blobs(self.url.rpartition("/")[0], self._server) if self._prefix else None

    def origin(self) -> str:
        return f"{self.client.endpoint} {self.url}"

    def _full(self, key: str) -> str:
        if not {"", ".", ".."}.isdisjoint(key.split("/")):
            raise ValueError(f"{self.url}/{key} has an empty part, '.' or '..', which S3 does not resolve")
        return self._prefix + key

    @property
    def client(self) -> Client:
        if self._connected is None or self._connected[0] != os.getpid():  # A child shares no connection.
            self._connected = os.getpid(), client_for(*self._server)
        return self._connected[1]

    def _request(self, operation: str, key: str, **more: Any) -> dict[str, Any]:
        url, full = f"{self.url}/{key}", self._full(key)
        return self.client.request(url, operation, Bucket=self._bucket, Key=full, **more)

    def get(
        self, key: str, start: int = 0, count: int | None = None, known: Blob | None = None
    ) -> Blob | None:
        """Nothing is sent if the object is still the one that is `known`."""
        span = str(start) if start < 0 else f"{start}-{'' if count is None else start + count - 1}"
        more = {} if span == "0-" else {"Range": f"bytes={span}"}
        try:
            reply = self._request("get_object", key, **more, **({"IfNoneMatch": known.tag} if known else {}))
        except Refusal as refusal:
            return None if refusal.is_absent else known or Blob(b"", "")
        except Denied as denial:
            if self._is_listed(key, denial):
                raise
            return None
        whole = "ContentRange" not in reply  # A server may ignore the range.
        return Blob(reply["Body"][start:][:count] if whole else reply["Body"], reply["ETag"])

    def _is_listed(self, key: str, denial: Denied) -> bool:
        """Those who may not list the whole bucket are denied an absent object too."""
        url, full = f"{self.url}/{key}", self._full(key)
        try:
            page = self.client.request(url, "list_objects_v2", Bucket=self._bucket, Prefix=full, MaxKeys=1)
        except Denied:
            raise Hidden(f"{denial}. It may be absent, but only the right s3:ListBucket shows that") from None
        return any(each["Key"] == full for each in page.get("Contents", ()))

    def first_of(self, keys: Sequence[str]) -> tuple[str, Blob] | None:
        """One that is hidden counts as absent if a later one can be read."""
        hidden = None
        for key in keys:
            try:
                if blob := self.get(key):
                    return key, blob
            except Hidden as error:
                hidden = hidden or error
        if hidden:
            raise hidden
        return None

    def get_with_age(self, key: str) -> tuple[Blob, float] | None:
        """Also the seconds since it was written, by the server's clock."""
        try:
            reply = self._request("get_object", key)
        except Refusal:
            return None
        headers = reply["ResponseMetadata"]["HTTPHeaders"]
        now, then = (email.utils.parsedate_to_datetime(headers[name]) for name in ("date", "last-modified"))
        return Blob(reply["Body"], reply["ETag"]), (now - then).total_seconds()

    def put(self, key: str, data: bytes) -> None:
        self._request("put_object", key, Body=data)

    def replace(self, key: str, data: bytes, sync: bool) -> None:
        self.put(key, data)  # A server takes an object in one step, and keeps it.

    def put_new(self, key: str, data: bytes) -> None:
        """An object that is there stays, since it may have been published while this job was paused."""
        for attempt in range(1, 10):
            if self._put_if(key, None, data) or self.get(key, 0, 1):  # A race may have had no winner.
                return
            pause(attempt)
        raise OSError(errno.EIO, f"{self.client.endpoint} keeps refusing {self.url}/{key}, which is absent")

    def swap(self, key: str, old: Blob | None, data: bytes) -> bool:
        """Write an object only if it is still `old`.

        A write whose reply was lost is sent again, and so may give False although it succeeded.
        """
        self.check_conditions()
        return self._put_if(key, old, data, self.client.wants_bare_tags)

    def _put_if(self, key: str, old: Blob | None, data: bytes, bare: bool = False) -> bool:
        condition = {"IfMatch": old.tag.strip('"') if bare else old.tag} if old else {"IfNoneMatch": "*"}
        try:
            return bool(self._request("put_object", key, Body=data, **condition))
        except Refusal:
            return False

    def check_conditions(self) -> None:
        """Try them before a process's first write, since some servers accept them and write anyway.

        Some releases of Ceph match a tag only without its quotes.
        """
        if self.client.honours_conditions:
            return
        key, wrong = TRIAL + uuid.uuid4().hex, Blob(b"", f'"{"0" * 32}"')
        self.put(key, b"0")
        try:
            ignored = self._put_if(key, None, b"1")
            for bare in (False, True):
                ignored = ignored or self._put_if(key, wrong, b"2", bare)
                self._put_if(key, self.get(key), b"3", bare)
                if not (refused := (found := self.get(key)) is None or found.data != b"3"):
                    break
        finally:
            self.delete(key)
        if ignored or refused:
            raise OSError(
                f"cannot write to {self.url}: the server {self.client.endpoint} "
                f"{'ignores' if ignored else 'refuses'} conditional writes (If-Match and If-None-Match), "
                "without which two jobs would lose each other's data; it can only be read"
            )
        self.client.wants_bare_tags, self.client.honours_conditions = bare, True

    def copy(self, source: str, key: str) -> None:
        try:
            self._request("copy_object", key, CopySource={"Bucket": self._bucket, "Key": self._full(source)})
        except Refusal:
            raise FileNotFoundError(f"another job has removed {self.url}/{source}") from None

    def delete(self, *keys: str) -> None:
        """One by one, since servers disagree on the checksum of a request for many."""
        overlapped(self._delete, keys, self.in_flight)

    def clear(self, first: str) -> None:
        """Delete all, but one object before the others."""
        self.delete(first)
        self.delete(*self.keys())

    def _delete(self, key: str) -> None:
        with contextlib.suppress(Refusal):  # Some servers mind if it has gone already.
            self._request("delete_object", key)

    def _listed(self, whole: bool = True, **more: Any) -> dict[str, str]:
        """The names under this prefix, each with its tag if it is an object's."""
        more |= {"Bucket": self._bucket, "Prefix": self._prefix}
        found = {}
        while True:
            page = self.client.request(self.url, "list_objects_v2", **more)
            for each in (*page.get("CommonPrefixes", ()), *page.get("Contents", ())):
                found[(each.get("Prefix") or each["Key"])[len(self._prefix) :]] = each.get("ETag", "")
            if not whole or not page.get("IsTruncated"):
                return found
            more["ContinuationToken"] = page["NextContinuationToken"]

    def _tags(self) -> dict[str, str]:
        return {name: tag for name, tag in self._listed().items() if name and name[-1] != "/"}

    def keys(self) -> list[str]:
        return list(self._tags())

    def stamp(self) -> str:
        return hashlib.sha256(ascii(sorted(self._tags().items())).encode()).hexdigest()

    def entries(self, whole: bool = True) -> list[str]:
        """The objects and prefixes directly under this one, or their first page. A prefix ends in a slash."""
        return [name for name in self._listed(whole, Delimiter="/") if name.strip("/")]

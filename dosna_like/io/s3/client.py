"""Requests to an S3 server. botocore finds the credentials and signs; failures are retried, then named.

The clients that are written in Rust or C++ would not survive a fork.
"""

import base64
import contextlib
import errno
import functools
import hashlib
import os
import random
import re
import socket
import threading
import time
import urllib.parse
from typing import Any, NamedTuple

from dosna_like.base.errors import require
from dosna_like.io.blobs import refuse_keys
from dosna_like.io.s3.pace import Pace

MOST_REQUESTS = 32
"""That one process has under way."""
# A bare 404 may be a reply that was cut short, or a proxy's. It does not say that the object is absent.
_PASSING = {"404", "RequestTimeout", "IncompleteBody"}
_THROTTLED = (429, 503)
_CONTENDED = {"ConditionalRequestConflict", "ConcurrentModification", "OperationAborted"}
_WRONG_KEYS = {
    "InvalidAccessKeyId",
    "SignatureDoesNotMatch",
    "ExpiredToken",
    "InvalidToken",
    "InvalidTokenId",
}
_ANSWERS = {"NoSuchKey", "PreconditionFailed", "304", "412", "InvalidRange"}
_SOCKET_OPTIONS = [(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1), (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)]
_METHODS = {"get_object": "GET", "put_object": "PUT"}
_HEADERS = {
    "Range": "Range",
    "IfMatch": "If-Match",
    "IfNoneMatch": "If-None-Match",
    "ContentMD5": "Content-MD5",
}
_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}


class Refusal(Exception):
    """An answer that says something about the object: it is absent, or a condition does not hold."""

    def __init__(self, code: str) -> None:
        self.is_absent = code == "NoSuchKey"


class Denied(PermissionError):
    """The keys are good, but lack a right."""


def pause(attempt: int) -> None:
    """Wait a random time, which doubles with each attempt, so that contenders draw apart."""
    time.sleep(random.SystemRandom().uniform(0.5, 1) * min(5, 0.025 * 2 ** min(attempt, 10)))


class _Signer(NamedTuple):
    """botocore's client and its credentials, as they were found at one time."""

    client: Any
    credentials: Any


class Client:
    """One process's connections to one server. botocore's client sends through them too."""

    def __init__(self, endpoint_url: str | None, anonymous: bool) -> None:
        require("botocore", "S3", "s3")
        from botocore import httpsession, session, utils

        refuse_keys(endpoint_url=endpoint_url or os.environ.get("AWS_ENDPOINT_URL"))
        self._server, self._renewing = (endpoint_url, anonymous), threading.Lock()
        self._signer = self._sign_in(found := session.Session())
        self.endpoint: str = self._signer.client.meta.endpoint_url
        refuse_keys(endpoint_url=self.endpoint)
        self.honours_conditions = self.wants_bare_tags = self._wants_md5 = False
        seconds = float(os.environ.get("DOSNA_LIKE_S3_TIMEOUT", 30))
        self._attempts = max(1, int(os.environ.get("AWS_MAX_ATTEMPTS", 9)))
        self._counts_throttling = "AWS_MAX_ATTEMPTS" in os.environ
        self._room, self._pace = threading.Semaphore(MOST_REQUESTS), Pace(4 * seconds)
        self._connections = httpsession.URLLib3Session(
            verify=found.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE") or True,
            proxies=utils.get_environ_proxies(self.endpoint),
            timeout=(seconds / 3, seconds),
            max_pool_connections=MOST_REQUESTS,
            socket_options=_SOCKET_OPTIONS,
        )
        self._roots: dict[str, str] = {}
        """The URL of each bucket; empty if the server wants it addressed or signed in another way."""

    def _sign_in(self, session: Any) -> _Signer:
        from botocore import UNSIGNED, config, exceptions, handlers

        endpoint_url, anonymous = self._server
        settings = config.Config(
            signature_version=UNSIGNED if anonymous else None,
            retries={"total_max_attempts": 1},  # Its own retries leave out a reply that is cut short.
            parameter_validation=False,
            user_agent="dosna_like",  # Its own is put together anew for each request.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        try:
            client = session.create_client("s3", endpoint_url=endpoint_url, config=settings)
            credentials = None if anonymous else session.get_credentials()
        except exceptions.BotoCoreError as error:
            raise OSError(f"cannot set up a connection to S3: {error}") from None
        events = client.meta.events
        events.register("before-send.s3", lambda request, **_: self._connections.send(request))
        events.unregister("before-call.s3", handlers.add_expect_header)  # It doubles the wait for a chunk.
        return _Signer(client, credentials)

    def _renew(self, refused: _Signer) -> None:
        """botocore reads a file of keys only once. One thread looks again for all."""
        from botocore import session

        with self._renewing, contextlib.suppress(OSError):
            if self._signer is refused:
                signer = self._sign_in(session.Session())
                if signer.credentials and signer.client.meta.endpoint_url == self.endpoint:
                    self._signer = signer

    def request(self, url: str, operation: str, **parameters: Any) -> dict[str, Any]:
        """The reply, with its body read. `url` is what the request is about."""
        from botocore import exceptions as errors
        from urllib3.exceptions import SSLError  # Within a reply's body, botocore lets it pass.

        cut = errors.ConnectionError, errors.HTTPClientError, errors.IncompleteReadError, SSLError
        attempts, throttlings, renewed, started = 0, 0, False, time.monotonic()
        while True:
            if self._wants_md5 and operation == "put_object":
                digest = hashlib.md5(parameters["Body"], usedforsecurity=False).digest()
                parameters["ContentMD5"] = base64.b64encode(digest).decode()
            try:
                with self._room:
                    sent, signer = self._pace.wait(), self._signer
                    reply = self._send(signer, operation, parameters, directly=not attempts)
                self._pace.taken()
                return reply
            except errors.ClientError as error:
                code, text = (error.response["Error"].get(name) or "" for name in ("Code", "Message"))
                status = error.response["ResponseMetadata"].get("HTTPStatusCode", 0)
                reason = f"status {status}, {code}"
                if status in _THROTTLED or code == "SlowDown":
                    throttlings += 1
                    is_spent = self._counts_throttling and attempts + throttlings >= self._attempts
                    if self._pace.throttled(sent, started) and not is_spent:
                        continue
                    break
                self._pace.taken()
                if code in _WRONG_KEYS and not renewed:
                    self._renew(signer)
                    renewed = True
                    continue
                if operation == "put_object" and "Content-MD5" in text and "ContentMD5" not in parameters:
                    self._wants_md5 = True  # As Object Lock does. It costs too much to send unasked.
                    continue
                if code in _ANSWERS or (code in _CONTENDED and {"IfMatch", "IfNoneMatch"} & {*parameters}):
                    raise Refusal(code) from None
                is_passing = status == 408 or (status >= 500 and status != 501)
                if not is_passing and code not in _PASSING | _CONTENDED:
                    raise self._refused(url, code, status) from None
            except cut as error:
                if doubt := re.search(r"certificate verify failed[^(]*", str(error)):
                    raise OSError(
                        f"cannot trust {self.endpoint} for {url} ({doubt[0].rstrip('. ')}); "
                        "if the site has its own authority, set AWS_CA_BUNDLE to the file of its certificate"
                    ) from None
                reason = type(error).__name__
            except errors.NoCredentialsError:
                raise PermissionError(
                    f"there are no keys for {url}; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
                    "AWS_PROFILE, or for public data pass anonymous=True (--anonymous)"
                ) from None
            except errors.BotoCoreError as error:
                raise OSError(f"cannot reach {url}: {error}") from None
            if (attempts := attempts + 1) >= self._attempts:
                break
            pause(attempts)
        count = attempts + throttlings
        raise OSError(errno.EIO, f"{self.endpoint} failed {count} times on {url}; the last was: {reason}")

    def _send(self, signer: _Signer, operation: str, parameters: Any, directly: bool) -> dict[str, Any]:
        root = directly and operation in _METHODS and self._root(parameters["Bucket"])
        outcome = self._directly(signer, _METHODS[operation], root, parameters) if root else 0
        if isinstance(outcome, dict):
            return outcome
        reply = dict(getattr(signer.client, operation)(**parameters))
        if outcome in (301, 307, 400, 403):
            self._roots[parameters["Bucket"]] = ""
        return reply | ({"Body": reply["Body"].read()} if "Body" in reply else {})

    def _directly(self, signer: _Signer, method: str, root: str, parameters: Any) -> dict[str, Any] | int:
        """Get or put an object without botocore's client. Of any reply but the few known here, the status.

        The client resolves the endpoint and parses some forty fields anew for each request, which takes more
        time than decoding a chunk.
        """
        from botocore import auth, awsrequest, exceptions, response

        headers = {header: parameters[name] for name, header in _HEADERS.items() if name in parameters}
        url, data = root + urllib.parse.quote(parameters["Key"], safe="/~"), parameters.get("Body")
        request = awsrequest.AWSRequest(method, url, headers, data, stream_output=True)
        if signer.credentials:
            keys = signer.credentials.get_frozen_credentials()
            auth.S3SigV4Auth(keys, "s3", signer.client.meta.region_name).add_auth(request)
        reply = self._connections.send(request.prepare())
        status, found = reply.status_code, reply.headers
        body = response.StreamingBody(reply.raw, None).read()  # In parts, threads would queue after each.
        if status in (200, 206) and "ETag" in found and found.get("Content-Length") == str(len(body)):
            part = {"ContentRange": found["Content-Range"]} if status == 206 else {}
            return {"Body": body, "ETag": found["ETag"], "ResponseMetadata": {"HTTPHeaders": found}} | part
        named = re.search(rb"<Code>(\w{1,64})</Code>", body)
        code = named[1].decode() if named and status not in (304, 412) else str(status)
        if status in (304, 409, 412, *_THROTTLED) or (status, code) == (404, "NoSuchKey"):
            error = {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}
            raise exceptions.ClientError(error, method)
        return int(status)

    def _root(self, bucket: str) -> str:
        if bucket not in self._roots:
            url = self._signer.client.generate_presigned_url("get_object", {"Bucket": bucket, "Key": "k"})
            self._roots[bucket] = url.partition("?")[0].removesuffix("k")
        return self._roots[bucket]

    def _refused(self, url: str, code: str, status: int) -> OSError:
        """The server's own text is left out, since it may quote the keys."""
        where = f"{url} at {self.endpoint}"
        if code == "NoSuchBucket":
            return FileNotFoundError(f"there is no bucket for {where}; create it, or check the endpoint")
        if code in _WRONG_KEYS:
            return PermissionError(f"the keys for {where} are wrong or have expired ({code})")
        if status in (401, 403):
            return Denied(f"access to {where} is denied ({code}); check the keys and their rights")
        if status == 501:
            return OSError(f"the server lacks a feature that {where} needs, such as conditional writes")
        return OSError(f"the request for {where} was refused with status {status}, {code}")


def client_for(endpoint_url: str | None, anonymous: bool) -> Client:
    """Setting one up takes a tenth of a second, so it is kept for as long as the settings stay the same."""
    settings = frozenset(item for item in os.environ.items() if item[0].startswith(("AWS_", "DOSNA_LIKE_S3")))
    paths = (os.path.expanduser(os.environ.get(name, default)) for name, default in _FILES.items())
    changed = tuple(os.stat(path).st_ctime_ns for path in paths if os.path.isfile(path))
    return _kept(endpoint_url, anonymous, settings, changed, os.getpid())


@functools.lru_cache(16)
def _kept(endpoint_url: str | None, anonymous: bool, *_: object) -> Client:
    return Client(endpoint_url, anonymous)

"""Requests to an S3 server. botocore finds the credentials and signs; failures are retried, then named."""

import errno
import functools
import os
import random
import re
import socket
import threading
import time
import urllib.parse
from typing import Any

from dosna_like.base.errors import require
from dosna_like.io.blobs import refuse_keys

MOST_REQUESTS = 32
"""That one process has under way."""
# A bare 404 may be a reply that was cut short, or a proxy's. It does not say that the object is absent.
_PASSING = {"404", "RequestTimeout", "SlowDown", "IncompleteBody"}
_CONTENDED = {"ConditionalRequestConflict", "OperationAborted"}
_WRONG_KEYS = {"InvalidAccessKeyId", "SignatureDoesNotMatch"}
_WRONG_TOKEN = {"ExpiredToken", "InvalidToken", "InvalidTokenId"}
_ANSWERS = {"NoSuchKey", "PreconditionFailed", "304", "412", "InvalidRange"}
_SOCKET_OPTIONS = [(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1), (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)]
_METHODS = {"get_object": "GET", "put_object": "PUT"}
_HEADERS = {"Range": "Range", "IfMatch": "If-Match", "IfNoneMatch": "If-None-Match"}


class Refusal(Exception):
    """An answer that says something about the object: it is absent, or a condition does not hold."""

    def __init__(self, code: str) -> None:
        self.is_absent = code == "NoSuchKey"


def pause(attempt: int) -> None:
    """Wait a random time, which doubles with each attempt, so that contenders draw apart."""
    time.sleep(random.SystemRandom().uniform(0.5, 1) * min(5, 0.025 * 2 ** min(attempt, 10)))


class Client:
    """One process's connections to one server. botocore's client sends through them too."""

    def __init__(self, endpoint_url: str | None, anonymous: bool) -> None:
        botocore = require("botocore", "S3", "s3")
        from botocore import config, exceptions, handlers, httpsession, session, utils

        self._room = threading.Semaphore(MOST_REQUESTS)
        self._attempts = max(1, int(os.environ.get("AWS_MAX_ATTEMPTS", 9)))
        settings = config.Config(
            signature_version=botocore.UNSIGNED if anonymous else None,
            retries={"total_max_attempts": 1},  # Its own retries leave out a reply that is cut short.
            parameter_validation=False,
            user_agent="dosna_like",  # Its own is put together anew for each request.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        refuse_keys(endpoint_url=endpoint_url or os.environ.get("AWS_ENDPOINT_URL"))
        try:
            found = session.Session()
            self._client = found.create_client("s3", endpoint_url=endpoint_url, config=settings)
            self._credentials = None if anonymous else found.get_credentials()
        except exceptions.BotoCoreError as error:
            raise OSError(f"cannot set up a connection to S3: {error}") from None
        self.endpoint: str = self._client.meta.endpoint_url
        refuse_keys(endpoint_url=self.endpoint)
        self.honours_conditions = False
        seconds = float(os.environ.get("DOSNA_LIKE_S3_TIMEOUT", 30))
        self._connections = httpsession.URLLib3Session(
            verify=found.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE") or True,
            proxies=utils.get_environ_proxies(self.endpoint),
            timeout=(seconds / 3, seconds),
            max_pool_connections=MOST_REQUESTS,
            socket_options=_SOCKET_OPTIONS,
        )
        events = self._client.meta.events
        events.register("before-send.s3", lambda request, **_: self._connections.send(request))
        events.unregister("before-call.s3", handlers.add_expect_header)  # It doubles the wait for a chunk.
        self._roots: dict[str, str] = {}
        """The URL of each bucket; empty if the server wants it addressed or signed in another way."""

    def request(self, url: str, operation: str, **parameters: Any) -> dict[str, Any]:
        """The reply, with its body read. `url` is what the request is about."""
        from botocore import exceptions as errors
        from urllib3.exceptions import SSLError  # Within a reply's body, botocore lets it pass.

        cut = errors.ConnectionError, errors.HTTPClientError, errors.IncompleteReadError, SSLError
        for attempt in range(1, self._attempts + 1):
            try:
                with self._room:
                    if attempt == 1 and (reply := self._directly(operation, parameters)):
                        return reply
                    reply = dict(getattr(self._client, operation)(**parameters))
                    return reply | ({"Body": reply["Body"].read()} if "Body" in reply else {})
            except errors.ClientError as error:
                code = error.response["Error"].get("Code", "")
                status = error.response["ResponseMetadata"].get("HTTPStatusCode", 0)
                if code in _ANSWERS:
                    raise Refusal(code) from None
                is_busy = status in (408, 429) or (status >= 500 and status != 501)
                if not is_busy and code not in _PASSING | _CONTENDED:
                    raise self._refused(url, code, status) from None
                reason = f"status {status}, {code}"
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
            if attempt < self._attempts:
                pause(attempt)
        raise OSError(errno.EIO, f"{self.endpoint} failed {attempt} times on {url}; the last was: {reason}")

    def _directly(self, operation: str, parameters: dict[str, Any]) -> dict[str, Any] | None:
        """Get or put an object without botocore's client. None for any reply but the few known here.

        The client resolves the endpoint and parses some forty fields anew for each request, which takes more
        time than decoding a chunk.
        """
        from botocore import auth, awsrequest, response

        if operation not in _METHODS or not (root := self._root(bucket := parameters["Bucket"])):
            return None
        headers = {header: parameters[name] for name, header in _HEADERS.items() if name in parameters}
        url, data = root + urllib.parse.quote(parameters["Key"], safe="/~"), parameters.get("Body")
        request = awsrequest.AWSRequest(_METHODS[operation], url, headers, data, stream_output=True)
        if self._credentials:
            keys = self._credentials.get_frozen_credentials()
            auth.S3SigV4Auth(keys, "s3", self._client.meta.region_name).add_auth(request)
        reply = self._connections.send(request.prepare())
        status, found = reply.status_code, reply.headers
        body = response.StreamingBody(reply.raw, None).read()  # In parts, threads would queue after each.
        if status in (200, 206) and "ETag" in found and found.get("Content-Length") == str(len(body)):
            part = {"ContentRange": found["Content-Range"]} if status == 206 else {}
            return {"Body": body, "ETag": found["ETag"], "ResponseMetadata": {"HTTPHeaders": found}} | part
        if status in (304, 412) or (status == 404 and b"<Code>NoSuchKey</Code>" in body):
            raise Refusal("NoSuchKey" if status == 404 else str(status))
        if status in (301, 307, 400, 403):
            self._roots[bucket] = ""
        return None

    def _root(self, bucket: str) -> str:
        if bucket not in self._roots:
            url = self._client.generate_presigned_url("get_object", {"Bucket": bucket, "Key": "k"})
            self._roots[bucket] = url.partition("?")[0].removesuffix("k")
        return self._roots[bucket]

    def _refused(self, url: str, code: str, status: int) -> OSError:
        """The server's own text is left out, since it may quote the keys."""
        where = f"{url} at {self.endpoint}"
        if code == "NoSuchBucket":
            return FileNotFoundError(f"there is no bucket for {where}; create it, or check the endpoint")
        if code in _WRONG_KEYS | _WRONG_TOKEN:
            return PermissionError(f"the keys for {where} are wrong or have expired ({code})")
        if status in (401, 403):
            return PermissionError(f"access to {where} is denied ({code}); check the keys and their rights")
        if status == 501:
            return OSError(f"the server lacks a feature that {where} needs, such as conditional writes")
        return OSError(f"the request for {where} was refused with status {status}, {code}")


def client_for(endpoint_url: str | None, anonymous: bool) -> Client:
    """Setting one up takes a tenth of a second, so it is kept for as long as the settings stay the same."""
    settings = frozenset(item for item in os.environ.items() if item[0].startswith(("AWS_", "DOSNA_LIKE_S3")))
    return _kept(endpoint_url, anonymous, settings, os.getpid())


@functools.lru_cache(16)
def _kept(endpoint_url: str | None, anonymous: bool, *_: object) -> Client:
    return Client(endpoint_url, anonymous)

"""Requests to an S3 server. botocore finds the credentials and signs; failures are retried, then named."""

import errno
import functools
import itertools
import os
import random
import re
import threading
import time
from typing import Any

from dosna_like._base.errors import require
from dosna_like.io.urls import refuse_keys

MOST_REQUESTS = 32
"""That one process has under way."""
# A bare 404 may be a reply that was cut short, or a proxy's. It does not say that the object is absent.
_PASSING = {
    "404",
    "RequestTimeout",
    "SlowDown",
    "ConditionalRequestConflict",
    "OperationAborted",
    "IncompleteBody",
}
_WRONG_KEYS = {
    "InvalidAccessKeyId",
    "SignatureDoesNotMatch",
    "ExpiredToken",
    "InvalidToken",
    "InvalidTokenId",
}
_ANSWERS = {"NoSuchKey", "PreconditionFailed", "304", "412", "InvalidRange"}


class Refusal(Exception):
    """An answer that says something about the object: it is absent, or a condition does not hold."""

    def __init__(self, code: str) -> None:
        self.code = code


def pause(attempt: int) -> None:
    """Wait a random time, which doubles with each attempt, so that contenders draw apart."""
    time.sleep(random.SystemRandom().uniform(0.5, 1) * min(5, 0.025 * 2 ** min(attempt, 10)))


class Client:
    """One process's connections to one server."""

    def __init__(self, endpoint_url: str | None, anonymous: bool) -> None:
        botocore = require("botocore", "S3", "s3")
        from botocore import config, exceptions, handlers, session
        from urllib3.exceptions import SSLError  # Within a reply's body, botocore lets it pass.

        from dosna_like.io.s3.direct import DirectRequests

        self._errors, self._room = exceptions, threading.Semaphore(MOST_REQUESTS)
        self._cut = (
            exceptions.ConnectionError,
            exceptions.HTTPClientError,
            exceptions.IncompleteReadError,
            SSLError,
        )
        self._attempts = int(os.environ.get("AWS_MAX_ATTEMPTS", 9))
        seconds = float(os.environ.get("DOSNA_LIKE_S3_TIMEOUT", 30))
        settings = config.Config(
            signature_version=botocore.UNSIGNED if anonymous else None,
            connect_timeout=seconds / 3,
            read_timeout=seconds,
            retries={"total_max_attempts": 1},  # Its own retries leave out a reply that is cut short.
            max_pool_connections=MOST_REQUESTS,
            parameter_validation=False,
            user_agent="dosna_like",  # Its own is put together anew for each request.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        refuse_keys(endpoint_url=endpoint_url or os.environ.get("AWS_ENDPOINT_URL"))
        try:
            found = session.Session()
            self._client = found.create_client("s3", endpoint_url=endpoint_url, config=settings)
            self._direct = DirectRequests(self._client, None if anonymous else found.get_credentials())
        except exceptions.BotoCoreError as error:
            raise OSError(f"cannot set up a connection to S3: {error}") from None
        # Asking before each body is sent would double the wait for a chunk.
        self._client.meta.events.unregister("before-call.s3", handlers.add_expect_header)
        self.endpoint: str = self._client.meta.endpoint_url
        refuse_keys(endpoint_url=self.endpoint)
        self.honours_conditions = False

    def request(self, url: str, operation: str, **parameters: Any) -> dict[str, Any]:
        """The reply, with its body read. `url` is what the request is about."""
        errors = self._errors
        for attempt in itertools.count(1):
            try:
                with self._room:
                    return self._attempt(operation, parameters, first=attempt == 1)
            except errors.ClientError as error:
                code = error.response["Error"].get("Code", "")
                status = error.response["ResponseMetadata"].get("HTTPStatusCode", 0)
                if code in _ANSWERS:
                    raise Refusal(code) from None
                if code not in _PASSING and status not in (408, 429) and (status < 500 or status == 501):
                    raise self._refused(url, code, status) from None
                reason = f"status {status}, {code}"
            except self._cut as error:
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
            if attempt >= self._attempts:
                break
            pause(attempt)
        raise OSError(errno.EIO, f"{self.endpoint} failed {attempt} times on {url}; the last was: {reason}")

    def _attempt(self, operation: str, parameters: dict[str, Any], first: bool) -> dict[str, Any]:
        reply = self._direct.send(operation, parameters) if first else None
        if isinstance(reply, str):
            raise Refusal(reply)
        if reply is None:
            reply = getattr(self._client, operation)(**parameters)
            reply |= {"Body": reply["Body"].read()} if "Body" in reply else {}
        return dict(reply)

    def _refused(self, url: str, code: str, status: int) -> OSError:
        """The server's own text is left out, since it may quote the keys."""
        where = f"{url} at {self.endpoint}"
        if code == "NoSuchBucket":
            return FileNotFoundError(f"there is no bucket for {where}; create it, or check the endpoint")
        if code in _WRONG_KEYS:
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

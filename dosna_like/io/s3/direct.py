"""The first attempt to get or put an object, with botocore's signer and connections but without its client.

The client resolves the endpoint and parses some forty fields anew for each request, which takes more time
than decoding a chunk. Any reply but the few that are known here is left to it.
"""

import urllib.parse
from typing import Any

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.response import StreamingBody

_METHODS = {"get_object": "GET", "put_object": "PUT"}
_HEADERS = {"Range": "Range", "IfMatch": "If-Match", "IfNoneMatch": "If-None-Match"}


class DirectRequests:
    def __init__(self, client: Any, credentials: Any) -> None:
        """Without credentials, requests are not signed."""
        self._client, self._credentials = client, credentials
        self._roots: dict[str, str] = {}
        """The URL of each bucket; empty if the server wants it addressed or signed in another way."""

    def send(self, operation: str, parameters: dict[str, Any]) -> dict[str, Any] | str | None:
        """The reply as the client gives it, or the code of a refusal, or None if the client must try."""
        if operation not in _METHODS or not (root := self._root(bucket := parameters["Bucket"])):
            return None
        headers = {header: parameters[name] for name, header in _HEADERS.items() if name in parameters}
        url = root + urllib.parse.quote(parameters["Key"], safe="/~")
        request = AWSRequest(_METHODS[operation], url, headers, parameters.get("Body"), stream_output=True)
        if self._credentials:
            keys = self._credentials.get_frozen_credentials()
            S3SigV4Auth(keys, "s3", self._client.meta.region_name).add_auth(request)
        reply = self._client._endpoint.http_session.send(request.prepare())
        status, found = reply.status_code, reply.headers
        body = StreamingBody(reply.raw, None).read()  # In one piece, as threads would queue after each part.
        if status in (200, 206) and "ETag" in found and found.get("Content-Length") == str(len(body)):
            part = {"ContentRange": found["Content-Range"]} if status == 206 else {}
            return {"Body": body, "ETag": found["ETag"], "ResponseMetadata": {"HTTPHeaders": found}} | part
        if status in (301, 307, 400, 403):
            self._roots[bucket] = ""
        if status == 404 and b"<Code>NoSuchKey</Code>" in body:
            return "NoSuchKey"
        return str(status) if status in (304, 412) else None

    def _root(self, bucket: str) -> str:
        if bucket not in self._roots:
            url = self._client.generate_presigned_url("get_object", {"Bucket": bucket, "Key": "k"})
            self._roots[bucket] = url.partition("?")[0].removesuffix("k")
        return self._roots[bucket]

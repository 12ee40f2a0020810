"""How requests reach an S3 server. A stub on loopback stands in for it, so these tests always run."""

import contextlib
import datetime
import http.server
import json
import multiprocessing
import os
import subprocess
import threading
from concurrent import futures

import numpy as np
import pytest

from dosna_like.formats.zarr import documents
from dosna_like.formats.zarr.chunks import ChunkWriter, ZarrChunks
from dosna_like.io.s3.objects import S3Blobs, Server
from dosna_like.storage import Layout
from tests.io.faulty_proxy import serving

pytest.importorskip("botocore")

# A read goes past botocore's client, and a deletion goes through it.
both_ways = pytest.mark.parametrize("request_for", [S3Blobs.get, S3Blobs.delete])


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append((self.path, self.headers["Authorization"], self.client_address[1]))
        self.server.answering.wait(20)
        status, code = self.server.refusal(self.headers) or (200, "")
        body = f"<Error><Code>{code}</Code></Error>" * bool(code)
        with contextlib.suppress(OSError):
            self.wfile.write(
                f'HTTP/1.1 {status} -\r\nETag: "0"\r\nContent-Length: {len(body)}\r\n\r\n{body}'.encode()
            )

    do_GET = do_PUT = do_DELETE = answer


@contextlib.contextmanager
def stub(certificate=None):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False)
    server.request_queue_size, server.seen, server.answering = 64, [], threading.Event()
    server.refusal = lambda headers: None
    server.server_bind()
    server.server_activate()
    server.answering.set()
    with serving(server, certificate):
        server.blobs = S3Blobs("s3://bucket", Server(server.url))
        try:
            yield server
        finally:
            server.answering.set()


@pytest.fixture(autouse=True)
def settings(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower().endswith(("_proxy", "_ca_bundle")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "name")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")


@both_ways
@pytest.mark.parametrize("exempt", [False, True])
def test_a_proxy_is_used_unless_the_server_is_exempt(monkeypatch, request_for, exempt):
    with stub() as server, stub() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1" * exempt)
        request_for(server.blobs, "key")
    paths = [[path for path, _, _ in each.seen] for each in (server, proxy)]
    assert paths == ([["/bucket/key"], []] if exempt else [[], [f"{server.url}/bucket/key"]])


@both_ways
@pytest.mark.parametrize("variable", [None, "AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE"])
def test_certificates_are_checked(monkeypatch, tmp_path, request_for, variable):
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out trusted"
    names = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command.split(), *names], cwd=tmp_path, check=True)
    (tmp_path / "both").write_text((tmp_path / "key").read_text() + (tmp_path / "trusted").read_text())
    if variable:
        monkeypatch.setenv(variable, str(tmp_path / "trusted"))
    outcome = contextlib.nullcontext() if variable else pytest.raises(OSError, match="cannot trust")
    with stub(tmp_path / "both") as server, outcome:
        request_for(server.blobs, "key")
    assert len(server.seen) == bool(variable)


@both_ways
def test_a_silent_server_times_out(monkeypatch, request_for):
    monkeypatch.setenv("DOSNA_LIKE_S3_TIMEOUT", "0.3")
    with stub() as server, pytest.raises(OSError, match="TimeoutError"):
        server.answering.clear()
        request_for(server.blobs, "key")


@both_ways
def test_keys_that_expire_are_fetched_again(monkeypatch, tmp_path, request_for):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    (tmp_path / "config").write_text(f"[default]\ncredential_process = cat {tmp_path}/keys")
    soon = datetime.datetime.now(datetime.UTC) + datetime.timedelta(minutes=5)
    keys = {"Version": 1, "SecretAccessKey": "secret", "Expiration": soon.isoformat()}
    with stub() as server:
        for name in ("first", "second"):
            (tmp_path / "keys").write_text(json.dumps(keys | {"AccessKeyId": name}))
            request_for(server.blobs, "key")
            assert f"Credential={name}/" in server.seen[-1][1]


@both_ways
def test_a_renewed_file_of_keys_is_read_again(monkeypatch, tmp_path, request_for):
    def renew(name):
        (tmp_path / "credentials").write_text(f"[default]\naws_access_key_id={name}\naws_secret_access_key=x")

    def refusal(headers):
        return (400, "ExpiredToken") if "=expired/" in headers["Authorization"] else None

    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    renew("expired")
    with stub() as server:
        server.refusal = refusal
        with pytest.raises(PermissionError, match="have expired"):
            request_for(server.blobs, "key")
        renew("second")
        request_for(server.blobs, "key")
        renew("third")  # A new handle takes these even though the others still work.
        request_for(S3Blobs("s3://bucket", Server(server.url)), "key")
    assert "=second/" in server.seen[-2][1] and "=third/" in server.seen[-1][1]


@both_ways
@pytest.mark.parametrize("attempts", [None, 3])
def test_throttling_that_lasts_is_an_error_and_threads_share_the_wait(monkeypatch, request_for, attempts):
    monkeypatch.setenv("DOSNA_LIKE_S3_TIMEOUT", "0.2")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "3") if attempts else monkeypatch.delenv("AWS_MAX_ATTEMPTS")
    with stub() as server, futures.ThreadPoolExecutor(8) as threads:
        assert server.blobs.client
        server.refusal = lambda headers: (503, "SlowDown")
        for failed in [threads.submit(request_for, server.blobs, "key") for _ in range(1 if attempts else 8)]:
            assert "SlowDown" in str(failed.exception())
    assert len(server.seen) == attempts if attempts else 8 < len(server.seen) < 80


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_all_requests_share_their_connections_but_not_with_a_child():
    with stub() as server:
        server.blobs.get("key")
        child = multiprocessing.get_context("fork").Process(target=server.blobs.get, args=["key"])
        child.start()
        child.join(60)
        server.blobs.delete("key")
    reading, in_child, deleting = (port for _, _, port in server.seen)
    assert reading == deleting != in_child


def test_a_writer_can_be_closed_after_an_interrupt(monkeypatch):
    def interrupted(*_, **__):
        threading.Timer(0.2, server.answering.set).start()
        raise KeyboardInterrupt

    layout = Layout((40,), np.dtype("u1"), (1,), 0)
    encoding = documents.encoding_of(documents.array_document(layout, [], {}), layout.dtype)
    with stub() as server:
        server.blobs.get("key")
        server.answering.clear()
        writer = ChunkWriter(ZarrChunks(server.blobs, layout, encoding))
        writer.write((slice(0, 40),), np.ones(40, "u1"))
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(futures, "wait", interrupted)
            writer.finish()
        closing = threading.Thread(target=writer.close, daemon=True)
        closing.start()
        closing.join(10)
        assert not closing.is_alive()
        with pytest.raises(futures.CancelledError):
            writer.finish()

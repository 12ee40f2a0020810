"""A proxy on loopback, between a client and the tests' S3 server, that fails as networks and servers do."""

import contextlib
import http.client
import http.server
import os
import ssl
import threading
import time

ERRORS = {
    "412": (412, "PreconditionFailed"),
    "500": (500, "InternalError"),
    "throttle": (503, "SlowDown"),
    "429": (429, ""),
    "503": (503, ""),
    "409": (409, "ConcurrentModification"),
    "403": (403, "AccessDenied"),
    "404": (404, ""),
}
FAULTS = ["500", "throttle", "429", "drop", "lost reply", "cut", "stall"]


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.fault(self.command, self.path, self.headers)
        self.close_connection = fault in ("drop", "lost reply", "cut", "garble", "stall")
        if fault in ERRORS:
            return self.refuse(*ERRORS[fault])
        if fault == "no checksum":
            return self.refuse(
                400, "InvalidRequest", "Content-MD5 OR x-amz-checksum- HTTP header is required"
            )
        if fault in ("drop", "stall"):
            return time.sleep(1.2 * (fault == "stall"))
        if fault == "no conditions":  # As a server answers that writes anyway.
            return self.answer(200, [("ETag", '"0"')], b"")
        upstream = http.client.HTTPConnection(self.server.upstream)
        upstream.request(
            self.command, self.path, body, {n: x for n, x in self.headers.items() if n != "Expect"}
        )
        reply = upstream.getresponse()
        data = reply.read()
        upstream.close()
        if fault == "409 for 412" and reply.status == 412:
            return self.refuse(*ERRORS["409"])
        if fault == "403 for 404" and reply.status == 404:
            return self.refuse(*ERRORS["403"])
        headers = [
            each for each in reply.getheaders() if each[0] not in ("Content-Length", "Transfer-Encoding")
        ]
        if fault != "lost reply":
            self.answer(reply.status, headers, data, len(data) // 2 if fault in ("cut", "garble") else None)
        if fault == "garble":  # Past the encryption, so that the client finds a broken record.
            os.write(self.connection.fileno(), bytes(64))

    def refuse(self, status, code, text=""):
        body = f"<Error><Code>{code}</Code><Message>{text}</Message></Error>"
        self.answer(status, [], body.encode() * bool(code))

    def answer(self, status, headers, data, sent=None):
        self.send_response_only(status)
        for header in [*headers, ("Content-Length", len(data))]:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(data[:sent])

    do_GET = do_PUT = do_DELETE = forward


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_):
        """A client that gives up is no fault here."""


@contextlib.contextmanager
def faulty_proxy(certificate=None):
    """Set its `fault` to a function of the method, the path and the headers, which names a fault or None.

    With a file that holds a certificate and its key, it speaks HTTPS.
    """
    with serving(_Server(("127.0.0.1", 0), _Handler), certificate) as server:
        server.upstream = os.environ["AWS_ENDPOINT_URL"].removeprefix("http://")
        server.fault = lambda *_: None
        yield server


@contextlib.contextmanager
def serving(server, certificate=None):
    """Run a server on a thread, over HTTPS if there is a certificate. It gets a `url`."""
    with server:
        server.url = f"{'https' if certificate else 'http'}://127.0.0.1:{server.server_port}"
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()

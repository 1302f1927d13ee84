"""Buckets on loopback: moto or gcp-storage-emulator, behind a front that counts and misbehaves."""

import contextlib
import http.client
import json
import logging
import os
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock
from urllib.parse import parse_qs, unquote, urlsplit

import fsspec

from dlimp._base import buckets

LOOPBACK, BUCKET = "127.0.0.1", "robots"


@contextlib.contextmanager
def emulator(scheme):
    """Yields its port."""
    for name in ("werkzeug", "gcp_storage_emulator"):
        logging.getLogger(name).setLevel(logging.ERROR)
    if scheme == "s3":
        from moto.server import ThreadedMotoServer

        server = ThreadedMotoServer(LOOPBACK, 0, verbose=False)
        server.start()
        port = server.get_host_and_port()[1]
        forward(port, "PUT", f"/{BUCKET}", {}, b"")
    else:
        from gcp_storage_emulator.server import create_server

        server = create_server(LOOPBACK, 0, in_memory=True, default_bucket=BUCKET)
        server.start()
        port = server._api._httpd.server_port
    try:
        yield port
    finally:
        server.stop()


def forward(port, method, target, headers, body):
    with contextlib.closing(http.client.HTTPConnection(LOOPBACK, port)) as connection:
        connection.request(method, target, body, headers)
        reply = connection.getresponse()
        return reply.status, {k.lower(): v for k, v in reply.getheaders()}, reply.read()


@contextlib.contextmanager
def clients_at(port):
    """Sends both clients, here and in workers, to this port, and stops their searches for keys."""
    url = f"http://{LOOPBACK}:{port}"
    environment = {
        "STORAGE_EMULATOR_HOST": url,
        "FSSPEC_GS_TOKEN": "anon",
        "NO_GCE_CHECK": "true",
        "GCSFS_NO_TELEMETRY": "true",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "FSSPEC_S3_ENDPOINT_URL": url,
        "AWS_ENDPOINT_URL": url,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_MAX_ATTEMPTS": "1",
    }
    options = {"gs": {"token": "anon", "endpoint_url": url}, "s3": {"endpoint_url": url}}
    with (
        mock.patch.dict(os.environ, environment),
        mock.patch.dict(fsspec.config.conf, options, clear=True),
    ):
        for name in [n for n in os.environ if n == "AWS_PROFILE" or n.lower().endswith("_proxy")]:
            del os.environ[name]
        buckets._connect.cache_clear()
        try:
            yield
        finally:
            buckets._connect.cache_clear()


@dataclass
class Request:
    # One of list, find, read, copy, write and delete.
    kind: str
    name: str
    sent: int = 0


class Front(ThreadingHTTPServer):
    """`fault(request)` gives None, a status, or "cut" to break off a reply halfway."""

    request_queue_size = 256

    def __init__(self, scheme, port):
        super().__init__((LOOPBACK, 0), _Handler)
        self.scheme, self.behind, self.lock = scheme, port, threading.Lock()
        self.reset()

    def reset(self):
        self.requests, self.fault, self.page_size = [], lambda request: None, 1000

    def handle_error(self, request, address):
        """Clients hang up on requests that they no longer need."""

    def count(self, kind, name=""):
        return sum(r.kind == kind and name in r.name for r in self.requests)

    def sent(self, name=""):
        return sum(r.sent for r in self.requests if r.kind == "read" and name in r.name)

    def fail(self, kind, name, fault, times=10**9):
        faults = iter(range(times))
        self.fault = lambda r: (
            fault if r.kind == kind and name in r.name and next(faults, None) is not None else None
        )

    def put(self, local, name):
        """Uploads a file or folder with the client itself, and returns its URL."""
        local, url = Path(local), f"{self.scheme}://{BUCKET}/{name}"
        for path in filter(Path.is_file, [local, *local.rglob("*")]):
            below = "" if path == local else f"/{path.relative_to(local)}"
            self.client.pipe_file(url + below, path.read_bytes())
        self.requests = []
        return url

    def files(self, url):
        prefix = f"{url.partition('://')[2]}/"
        return {n.removeprefix(prefix): self.client.cat_file(n) for n in self.client.find(url)}

    @property
    def client(self):
        return fsspec.filesystem(self.scheme, use_listings_cache=False)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        front, request = self.server, self.classified()
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        front.requests.append(request)
        fault = front.fault(request)
        if isinstance(fault, int):
            status, headers, contents = fault, {}, self.refusal(fault)
        else:
            status, headers, contents = self.from_behind(request, body)
        self.send_response(status)
        if self.command != "HEAD" or isinstance(fault, int):
            headers["content-length"] = len(contents)
        for name in headers.keys() - {"connection", "server", "date", "transfer-encoding"}:
            self.send_header(name, headers[name])
        self.end_headers()
        if fault == "cut":
            contents, self.close_connection = contents[: len(contents) // 2], True
        if self.command != "HEAD":
            request.sent = len(contents)
            self.wfile.write(contents)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

    def log_message(self, *_):
        pass

    def classified(self):
        url = urlsplit(self.path)
        self.query = {name: values[0] for name, values in parse_qs(url.query).items()}
        name = unquote(url.path)
        if self.command == "GET" and (name.endswith(f"/b/{BUCKET}/o") or "list-type" in self.query):
            return Request("list", self.query.get("prefix", ""))
        if self.command in ("GET", "HEAD"):
            is_read = self.command == "GET" and not name.startswith("/storage/")
            return Request("read" if is_read else "find", name)
        if "/rewriteTo/" in name or "x-amz-copy-source" in self.headers:
            return Request("copy", name)
        return Request("delete" if self.command == "DELETE" else "write", name)

    def refusal(self, status):
        code = {403: "AccessDenied", 503: "SlowDown"}[status]
        if self.server.scheme == "s3":
            return f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
        return json.dumps({"error": {"code": status, "message": code}}).encode()

    def from_behind(self, request, body):
        front, target = self.server, self.path
        if request.kind == "list" and front.scheme == "s3" and "max-keys" not in self.query:
            target += f"&max-keys={front.page_size}"
        headers = {name: value for name, value in self.headers.items() if name != "Expect"}
        with front.lock:
            status, headers, contents = forward(front.behind, self.command, target, headers, body)
        if request.kind == "list" and front.scheme == "gs" and status == 200:
            # That emulator gives every listing as one page.
            whole, start = json.loads(contents), int(self.query.get("pageToken", 0))
            stop = start + min(front.page_size, int(self.query.get("maxResults", 1000)))
            rows = [(name, row) for name in ("prefixes", "items") for row in whole[name]]
            page = {n: [r for m, r in rows[start:stop] if m == n] for n in ("prefixes", "items")}
            page |= {"nextPageToken": str(stop)} if stop < len(rows) else {}
            contents = json.dumps(whole | page).encode()
        return status, headers, contents


@contextlib.contextmanager
def bucket(scheme):
    with emulator(scheme) as port, Front(scheme, port) as front, clients_at(front.server_port):
        threading.Thread(target=front.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield front
        finally:
            front.shutdown()

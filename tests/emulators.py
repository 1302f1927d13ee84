"""Buckets on loopback: moto or a small GCS, behind a front that counts and misbehaves."""

import contextlib
import functools
import hashlib
import http.client
import itertools
import json
import logging
import os
import re
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from dlimp._base import clients

LOOPBACK, BUCKET = "127.0.0.1", "robots"


@contextlib.contextmanager
def emulator(scheme):
    """Yields a function from a request's method, target, headers and body to the reply's three."""
    if scheme == "gs":
        yield Google().answer
        return
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer(LOOPBACK, 0, verbose=False)
    server.start()
    answer = functools.partial(forward, server.get_host_and_port()[1])
    answer("PUT", f"/{BUCKET}", {}, b"")
    try:
        yield answer
    finally:
        server.stop()


class Google:
    """Objects by the XML API, and listings by the JSON API. Headers' names are in lower case."""

    def __init__(self):
        self.objects, self.parts, self.generations = {}, {}, itertools.count(1700000000000000)

    def answer(self, method, target, headers, body):
        url = urlsplit(target)
        query, path = dict(parse_qsl(url.query, keep_blank_values=True)), unquote(url.path)
        if path == f"/storage/v1/b/{BUCKET}/o":
            return 200, {}, json.dumps(self.page(query)).encode()
        if path == "/token":
            return 200, {}, b'{"access_token": "granted", "expires_in": 3600}'
        if (name := path.removeprefix(f"/{BUCKET}/")) == path:
            return 404, {}, b""
        if "uploads" in query:
            return 200, {}, b"<Result><UploadId>1</UploadId></Result>"
        if "partNumber" in query:
            self.parts[name, query["partNumber"]] = body
            return 200, {"etag": '"part"'}, b""
        if method in ("PUT", "POST"):
            return self.write(name, headers, body, is_joined=method == "POST")
        if name not in self.objects:
            return 404, {}, b""
        contents, about = self.objects[name]
        if method == "DELETE":
            del self.objects[name]
            return 204, {}, b""
        if "range" not in headers:
            return 200, {**about, "content-length": len(contents)}, contents * (method == "GET")
        first, last = map(int, re.findall(r"\d+", headers["range"]))
        span = f"bytes {first}-{min(last, len(contents) - 1)}/{len(contents)}"
        return 206, {**about, "content-range": span}, contents[first : last + 1]

    def write(self, name, headers, body, is_joined):
        held = self.objects[name][1]["x-goog-generation"] if name in self.objects else "0"
        if headers.get("x-goog-if-generation-match", held) != held:
            return 412, {}, b""
        if is_joined:
            numbers = re.findall(r"<PartNumber>(\d+)", body.decode())
            body = b"".join(self.parts.pop((name, number)) for number in numbers)
        if source := headers.get("x-goog-copy-source"):
            body = self.objects[unquote(source).removeprefix(f"{BUCKET}/")][0]
        about = {
            "etag": f'"{hashlib.md5(body).hexdigest()}"',
            "x-goog-generation": str(next(self.generations)),
            "last-modified": "Mon, 01 Jan 2024 00:00:00 GMT",
        }
        self.objects[name] = body, about
        return 200, dict(about), f"<Result><ETag>{about['etag']}</ETag></Result>".encode()

    def page(self, query):
        prefix, rows = query.get("prefix", ""), {}
        for name in sorted(name for name in self.objects if name.startswith(prefix)):
            first, slash, _ = name[len(prefix) :].partition("/")
            if slash and "delimiter" in query:
                rows[folder] = "prefixes", (folder := f"{prefix}{first}/")
            else:
                contents, about = self.objects[name]
                row = {"size": str(len(contents)), "generation": about["x-goog-generation"]}
                rows[name] = "items", {"name": name, **row}
        start = int(query.get("pageToken", 0))
        stop = start + int(query.get("max-keys", 1000))
        page = {"nextPageToken": str(stop)} if stop < len(rows) else {}
        for kind, row in list(rows.values())[start:stop]:
            page.setdefault(kind, []).append(row)
        return page


def forward(port, method, target, headers, body):
    # moto checks no signature, but takes a request without one for a stranger's.
    headers = {"authorization": "AWS4-HMAC-SHA256 Credential=test/1/us-east-1/s3/", **headers}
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
        "NO_GCE_CHECK": "true",
        # obstore heeds neither switch for metadata servers, so all else is sent here too.
        **dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_IP"], f"{LOOPBACK}:{port}"),
        **dict.fromkeys(["AWS_METADATA_ENDPOINT", "http_proxy", "https_proxy"], url),
        "no_proxy": LOOPBACK,
        "CLOUDSDK_CONFIG": os.devnull,
        "AWS_ENDPOINT_URL": url,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_MAX_ATTEMPTS": "1",
        "BOTO_CONFIG": os.devnull,
    }
    others = re.compile(r"(AWS|GOOGLE|GCE)_.*|.*_proxy", re.IGNORECASE)
    kept = {name: value for name, value in os.environ.items() if not others.fullmatch(name)}
    with mock.patch.dict(os.environ, kept | environment, clear=True):
        clients._connect.cache_clear()
        try:
            yield
        finally:
            clients._connect.cache_clear()


@dataclass
class Request:
    # One of list, find, read, copy, write and delete.
    kind: str
    name: str
    headers: dict
    sent: int = 0


class Front(ThreadingHTTPServer):
    """`fault(request)` gives None, a status, "cut" to break off a reply halfway, or "lost" for a
    503 after the request has been carried out.
    """

    request_queue_size = 256

    def __init__(self, scheme, behind):
        super().__init__((LOOPBACK, 0), _Handler)
        self.scheme, self.behind, self.lock = scheme, behind, threading.Lock()
        self.reset()

    def reset(self):
        self.requests, self.fault, self.page_size = [], lambda request: None, 1000
        self.region = ""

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
        """Uploads a file or folder past the front, and returns its URL."""
        local, url = Path(local), f"{self.scheme}://{BUCKET}/{name}"
        for path in filter(Path.is_file, [local, *local.rglob("*")]):
            below = "" if path == local else f"/{path.relative_to(local)}"
            self.write(url + below, path.read_bytes())
        self.requests = []
        return url

    def write(self, url, contents):
        """Returns the headers of the reply."""
        headers = {"content-type": "application/octet-stream"}
        with self.lock:
            return self.behind("PUT", quote(url[4:]), headers, contents)[1]

    def files(self, url):
        client, folder = clients.of(url)
        names = [row[0] for row in client.rows(folder, True)]
        return {n[len(folder) + 1 :]: bytes(client.store.get(n).bytes()) for n in names}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        front, request = self.server, self.classified()
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        front.requests.append(request)
        fault = front.fault(request)
        if fault == "lost":
            fault = self.from_behind(request, body) and 503
        if isinstance(fault, int):
            status, headers, contents = fault, {}, self.refusal(fault)
        else:
            status, headers, contents = self.from_behind(request, body)
        self.send_response(status)
        headers["x-amz-bucket-region"] = front.region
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
        query, name = dict(parse_qsl(url.query)), unquote(url.path)
        headers = {key.lower(): value for key, value in self.headers.items() if key != "Expect"}
        kind = {"GET": "read", "HEAD": "find", "DELETE": "delete"}.get(self.command, "write")
        if name.startswith("/storage/") or "list-type" in query:
            bucket = name.removeprefix("/storage/v1/b").split("/")[1]
            kind, name = "list", f"/{bucket}/{query.get('prefix', '')}"
        is_copy = any(key.endswith("copy-source") for key in headers)
        return Request("copy" if is_copy else kind, name, headers)

    def refusal(self, status):
        code = {403: "AccessDenied", 503: "SlowDown"}[status]
        return f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()

    def from_behind(self, request, body):
        front = self.server
        target = self.path + f"&max-keys={front.page_size}" * (request.kind == "list")
        with front.lock:
            return front.behind(self.command, target, request.headers, body)


@contextlib.contextmanager
def bucket(scheme):
    with emulator(scheme) as behind, Front(scheme, behind) as front, clients_at(front.server_port):
        threading.Thread(target=front.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield front
        finally:
            front.shutdown()

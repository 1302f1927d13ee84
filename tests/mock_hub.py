"""As much of the Hugging Face Hub as its client needs to fetch a dataset, on loopback."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

_API = re.compile(r"/api/datasets/([^/]+/[^/]+)(?:/(revision|refs|tree)(?:/([^/]+))?)?")
_FILE = re.compile(r"/datasets/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


class Hub(ThreadingHTTPServer):
    """`faults` holds a status, or "cut", for each of the next requests whose path has `target`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.refs, self.commits, self.access = {}, {}, {}
        self.sent, self.faults, self.target = [], [], ""

    def push(self, repo, folder, *refs, below=""):
        paths = filter(Path.is_file, Path(folder).rglob("*"))
        files = {f"{below}{path.relative_to(folder)}": path.read_bytes() for path in paths}
        files[".gitattributes"] = f"# {len(self.commits)}".encode()
        self.commits[commit := _digest(repr(files).encode())] = files
        self.refs.setdefault(repo, {}).update(dict.fromkeys(refs or ["main"], commit))
        return commit

    def handle_error(self, request, address):
        """Clients hang up."""


def _digest(contents):
    return hashlib.sha1(contents).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        fault = hub.faults.pop() if hub.faults and hub.target in f"{self.command} {path}" else None
        if isinstance(fault, int):
            return self.reply(fault, {"Retry-After": 0})
        if not (match := _API.fullmatch(path) or _FILE.fullmatch(path)):
            return self.reply(404, {})
        repo, *rest = match.groups()
        kind, revision, name = (*rest, None) if match.re is _API else ("file", *rest)
        access = self.headers.get("Authorization") != "Bearer hf_secret" and hub.access.get(repo)
        if repo not in hub.refs or access == "private":
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        if access == "gated" and kind == "file":
            return self.reply(403, {"X-Error-Code": "GatedRepo"})
        commit = hub.refs[repo].get(revision := unquote(revision or "main"), revision)
        if commit not in hub.commits:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if kind == "file":
            contents, start = files[name := unquote(name)], 0
            headers = {"X-Repo-Commit": commit, "ETag": f'"{_digest(contents)}"'}
            hub.sent += [name] * (self.command == "GET")
            if wanted := self.headers.get("Range"):
                start = int(re.search(r"\d+", wanted)[0])
                headers["Content-Range"] = f"bytes {start}-{len(contents) - 1}/{len(contents)}"
            return self.reply(206 if wanted else 200, headers, contents[start:], fault == "cut")
        answer = {"id": repo, "sha": commit}
        if kind == "refs":
            refs = [{"name": n, "ref": n, "targetCommit": c} for n, c in hub.refs[repo].items()]
            answer = {"branches": refs[:1], "tags": refs[1:], "converts": []}
        elif kind == "tree":
            answer = [
                {"type": "file", "path": name, "size": len(contents), "oid": _digest(contents)}
                for name, contents in files.items()
            ]
        self.reply(200, {}, json.dumps(answer).encode())

    do_HEAD = do_GET

    def reply(self, status, headers, contents=b"", is_cut=False):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(contents)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(contents[: len(contents) // 2 if is_cut else None])
            self.close_connection = is_cut

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def served():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()

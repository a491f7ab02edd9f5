"""A web server on loopback, whose answers a test can change. It can stand in for the Hub or for a bucket."""

import base64
import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape

from tests.services import S3

COMMIT = "1" * 40
_DATE = "Mon, 01 Jan 2024 00:00:00 GMT"


class Request(NamedTuple):
    method: str
    target: str
    headers: dict
    body: bytes

    @property
    def path(self):
        return unquote(urlsplit(self.target).path)

    @property
    def query(self):
        return {name: values[0] for name, values in parse_qs(urlsplit(self.target).query).items()}


class Site:
    """Serves the files under `root`, and records the requests and the bytes sent.

    `rule` sees each request first. It answers with (status, headers, body), or returns None for the file.
    """

    def __init__(self, root):
        self.root, self.url = root, None
        self.requests, self.sent = [], 0
        self.rule = lambda request: None
        self.has_ranges, self.validators = True, ("ETag", "Last-Modified")

    def file(self, request, path=None):
        path = self.root / (path or request.path).lstrip("/")
        if not path.is_file():
            return 404, {}, b""
        data = path.read_bytes()
        known = {"ETag": f'"{_etag(path)}"', "Last-Modified": _DATE}
        headers = {name: known[name] for name in self.validators}
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("range", ""))
        if not (self.has_ranges and asked):
            return 200, headers, data
        first, last = int(asked[1]), min(int(asked[2]), len(data) - 1)
        if first > last:
            return 416, {}, b""
        return 206, headers | {"Content-Range": f"bytes {first}-{last}/{len(data)}"}, data[first : last + 1]


def _etag(path):
    return hashlib.sha1(path.read_bytes()).hexdigest()


@contextlib.contextmanager
def serve_site(root, tls=None):
    site = Site(root)

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_GET(self):
            given = {name.lower(): value for name, value in self.headers.items()}
            received = self.rfile.read(int(given.get("content-length", 0)))
            request = Request(self.command, self.path, given, received)
            site.requests.append(request)
            status, headers, body = site.rule(request) or site.file(request)
            headers = {"Content-Length": len(body)} | headers
            # A rule that claims a longer body than it gives makes an answer that breaks off.
            self.close_connection = headers["Content-Length"] != len(body)
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            if self.command != "HEAD":
                site.sent += len(body)
                self.wfile.write(body)

        do_HEAD = do_POST = do_PUT = do_GET  # noqa: N815

        def handle(self):
            with contextlib.suppress(OSError):
                super().handle()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        site.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.005,)).start()
        try:
            yield site
        finally:
            server.shutdown()


def act_as_hub(site, patch, cache):
    """Serve the folders OWNER/REPO/COMMIT as the Hub does. Return the branches, which a test may change."""
    from huggingface_hub import constants

    branches = {"main": COMMIT}

    def rule(request):
        if asked := re.fullmatch(r"/api/(?:models/|(?=datasets/))(.+?)/revision/(.+)", request.path):
            commit = branches.get(asked[2], asked[2])
            tree = site.root / asked[1] / commit
            if not tree.is_dir():
                code = "RevisionNotFound" if tree.parent.is_dir() else "RepoNotFound"
                return 404, {"X-Error-Code": code}, b""
            paths = filter(Path.is_file, tree.rglob("*"))
            files = [{"rfilename": str(p.relative_to(tree)), "size": p.stat().st_size} for p in paths]
            return 200, {}, json.dumps({"id": asked[1], "sha": commit, "siblings": files}).encode()
        return site.file(request, request.path.replace("/resolve/", "/"))

    site.rule = rule
    # The library reads its variables once, when it is imported.
    settings = {
        "ENDPOINT": site.url,
        "HF_HUB_CACHE": str(cache),
        "HF_HUB_OFFLINE": False,
    }
    for name, value in settings.items():
        patch.setattr(constants, name, value)
    patch.setenv("HF_TOKEN", "hf_made_up")
    return branches


def sign_for_the_range(site):
    """Redirect each file as the Hub does, to a URL that serves only the range that was asked for, if one was.

    Return a list that gets the requests which that URL refuses.
    """
    inner, refused = site.rule, []

    def rule(request):
        asked = request.headers.get("range", "any")
        if request.path.startswith("/api/"):
            return inner(request)
        if "range" not in request.query:
            return 302, {"Location": f"{request.path}?range={asked}"}, b""
        if request.query["range"] not in ("any", asked):
            refused.append(request)
            return 403, {}, b""
        return inner(request)

    site.rule = rule
    return refused


def act_as_object_stores(site, patch):
    """Serve each top folder as a bucket of S3, Google and Azure, and point their clients at it."""

    def rule(request):
        if "delimiter" not in request.query:
            return None
        forms = _AZURE_LISTING if "restype" in request.query else _S3_LISTING
        prefix = request.query.get("prefix", "")
        folder = site.root / request.path.strip("/") / prefix
        entries = []
        for path in sorted(folder.glob("*")):
            key = escape(prefix + path.name)
            if path.is_dir():
                entries.append(forms["folder"].format(key))
            else:
                entries.append(forms["file"].format(key, path.stat().st_size, _etag(path)))
        return 200, {}, forms["whole"].format("".join(entries)).encode()

    site.rule = rule
    settings = S3(urlsplit(site.url).port).environment() | {
        "GOOGLE_BASE_URL": site.url,
        "GOOGLE_BEARER_TOKEN": "made-up",
        "AZURE_STORAGE_ENDPOINT": site.url,
        "AZURE_STORAGE_ACCOUNT_NAME": "madeup",
        "AZURE_STORAGE_ACCOUNT_KEY": base64.b64encode(b"made-up").decode(),
    }
    for name, value in settings.items():
        patch.setenv(name, value)


# Google lists as S3 does.
_S3_LISTING = {
    "whole": "<ListBucketResult>{}</ListBucketResult>",
    "folder": "<CommonPrefixes><Prefix>{}/</Prefix></CommonPrefixes>",
    "file": (
        '<Contents><Key>{}</Key><Size>{}</Size><ETag>"{}"</ETag>'
        "<LastModified>2024-01-01T00:00:00Z</LastModified></Contents>"
    ),
}
_AZURE_LISTING = {
    "whole": "<EnumerationResults><Blobs>{}</Blobs></EnumerationResults>",
    "folder": "<BlobPrefix><Name>{}/</Name></BlobPrefix>",
    "file": (
        "<Blob><Name>{}</Name><Properties><Content-Length>{}</Content-Length><Etag>{}</Etag>"
        f"<Last-Modified>{_DATE}</Last-Modified><Content-Type>x</Content-Type></Properties></Blob>"
    ),
}

"""A mock server on loopback for the subset of Google Cloud Storage's JSON API that gcsfs calls."""

import contextlib
import itertools
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit


class Bucket(ThreadingHTTPServer):
    """A single bucket, which accepts any bucket name.

    Attributes:
      generations, metadata: of each object that was written through the API.
      writes: the times at which each object was written.
      statuses: a queue of HTTP error statuses to return for the next requests.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects, self.requests, self.writes, self.statuses = {}, [], {}, []
        self.generations, self.metadata, self.lock = {}, {}, threading.Lock()
        self._generation_counter = itertools.count(2)
        self.address = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def describe_object(self, name):
        return {
            "name": name,
            "bucket": "fake",
            "size": str(len(self.objects[name])),
            "generation": self.get_generation(name),
            "metadata": self.metadata.get(name, {}),
        }

    def get_generation(self, name):
        return str(self.generations.get(name, 1) if name in self.objects else 0)

    def put_object(self, name, content=b"", metadata=None):
        self.objects[name], self.metadata[name] = content, metadata or {}
        self.generations[name] = next(self._generation_counter)

    def meets_precondition(self, name, query):
        return query.get("ifGenerationMatch") in (None, self.get_generation(name))

    def list_objects(self, prefix, delimiter):
        suffixes = [name[len(prefix) :] for name in sorted(self.objects) if name.startswith(prefix)]
        nested_suffixes = [suffix for suffix in suffixes if delimiter and delimiter in suffix]
        return {
            "kind": "storage#objects",
            "items": [
                self.describe_object(prefix + suffix)
                for suffix in suffixes
                if suffix not in nested_suffixes
            ],
            "prefixes": sorted({f"{prefix}{suffix.split('/')[0]}/" for suffix in nested_suffixes}),
        }

    def build_response(self, method, url, headers, body):
        self.requests.append((method, url.path))
        if self.statuses:
            return (status := self.statuses.pop(0)), {"error": {"message": f"Status {status}"}}
        query, name = dict(parse_qsl(url.query)), unquote(url.path.partition("/o/")[2])
        if method == "POST":
            boundary = headers.get_param("boundary").encode()
            resource, content = (x.split(b"\n\n", 1)[1] for x in body.split(b"--" + boundary)[1:3])
            name = json.loads(resource)["name"]
            if not self.meets_precondition(name, query):
                return 412, {}
            self.put_object(name, content[:-1], json.loads(resource).get("metadata"))
            self.writes.setdefault(name, []).append(time.monotonic())
            return 200, self.describe_object(name)
        if not name:
            return 200, self.list_objects(query.get("prefix", ""), query.get("delimiter"))
        if name not in self.objects:
            return 404, {}
        if not self.meets_precondition(name, query):
            return 412, {}
        if method == "DELETE":
            del self.objects[name]
            return 200, {}
        return 200, self.objects[name] if query.get("alt") == "media" else self.describe_object(
            name
        )


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            url = urlsplit(self.path)
            status, content = self.server.build_response(self.command, url, self.headers, body)
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        with contextlib.suppress(ConnectionError):  # gcsfs drops the slower of two requests.
            self.end_headers()
            self.wfile.write(content)

    do_POST = do_DELETE = do_GET

    def log_message(self, *_):
        pass

"""As much of the Hub's HTTP interface as huggingface-hub needs to read and to commit, on loopback."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPO = r"([\w.-]+/[\w.-]+)"
REFUSALS = {
    "gated": (403, {"X-Error-Code": "GatedRepo"}),
    "missing": (404, {"X-Error-Code": "RepoNotFound"}),
    "busy": (429, {}),
}


def is_large(name):
    return name.endswith((".safetensors", ".bin"))


def describe(name, data):
    entry = {"size": len(data), "blobId": hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()}
    large = {"sha256": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
    return entry | ({"lfs": large} if is_large(name) else {})


def commit_of(files):
    return hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.private, self.blobs, self.pull_requests = {}, set(), {}, {}
        self.requests, self.tokens, self.weight_bytes_sent = [], set(), 0
        self.lists_sizes = True
        self.corrupts = lambda name: False

    def publish(self, repo, folder):
        self.repos[repo] = {path.name: path.read_bytes() for path in folder.iterdir()}

    def files(self, repo, revision):
        return self.pull_requests.get(revision) or self.repos[repo]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def reply(self, content, status=200, headers=None):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for key, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def route(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.requests.append((self.command, path))
        for pattern, answer in (
            (r"/api/repos/create", self.create),
            (r"/api/validate-yaml", lambda: self.reply({})),
            (r"/blobs/(\w+)", self.store_blob),
            (rf"/api/models/{REPO}(?:/revision/(.+))?", self.info),
            (rf"/api/models/{REPO}/tree/([^/]+)", self.tree),
            (rf"/api/models/{REPO}/preupload/.+", self.upload_modes),
            (rf"/api/models/{REPO}/commit/.+", self.commit),
            (rf"/{REPO}\.git/info/lfs/objects/batch", self.batch),
            (rf"/{REPO}/resolve/([^/]+)/(.+)", self.download),
        ):
            if match := re.fullmatch(pattern, path):
                hub.tokens.add(self.headers.get("Authorization"))
                if REPO in pattern and match[1] not in hub.repos:
                    return self.reply({}, *REFUSALS.get(match[1].split("/")[1], REFUSALS["missing"]))
                return answer(*match.groups())
        return self.reply({}, 404)

    do_GET = do_HEAD = do_POST = do_PUT = route  # noqa: N815

    def create(self):
        request = json.loads(self.body)
        repo = f"{request['organization']}/{request['name']}"
        existed = repo in self.server.repos
        if not existed and (request.get("private") or request.get("visibility") == "private"):
            self.server.private.add(repo)
        self.server.repos.setdefault(repo, {})
        self.reply({"url": f"{self.server.url}/{repo}"}, 409 if existed else 200)

    def info(self, repo, revision):
        if revision == "nowhere":
            return self.reply({}, 404, {"X-Error-Code": "RevisionNotFound"})
        files = self.server.files(repo, revision)
        siblings = [
            {"rfilename": name} | (describe(name, data) if self.server.lists_sizes else {})
            for name, data in files.items()
        ]
        return self.reply(
            {"id": repo, "sha": commit_of(files), "private": repo in self.server.private, "siblings": siblings}
        )

    def tree(self, repo, revision):
        entries = [(name, describe(name, data)) for name, data in self.server.files(repo, revision).items()]
        self.reply([{"type": "file", "path": name, "size": x["size"], "oid": x["blobId"]} for name, x in entries])

    def download(self, repo, revision, name):
        files = self.server.files(repo, revision)
        data, status = files[name], 200
        headers = {"ETag": f'"{hashlib.sha256(data).hexdigest()}"', "X-Repo-Commit": commit_of(files)}
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            data, status = data[int(wanted[1]) : int(wanted[2]) + 1], 206
        self.server.weight_bytes_sent += len(data) * (self.command == "GET" and is_large(name))
        self.reply(data, status, headers)

    def upload_modes(self, repo):
        names = [entry["path"] for entry in json.loads(self.body)["files"]]
        modes = [{"path": x, "uploadMode": "lfs" if is_large(x) else "regular", "shouldIgnore": False} for x in names]
        self.reply({"files": modes})

    def batch(self, repo):
        objects = json.loads(self.body)["objects"]
        places = [x | {"actions": {"upload": {"href": f"{self.server.url}/blobs/{x['oid']}"}}} for x in objects]
        self.reply({"transfer": "basic", "objects": places})

    def store_blob(self, oid):
        self.server.blobs[oid] = self.body
        self.reply({})

    def commit(self, repo):
        hub, files = self.server, dict(self.server.repos[repo])
        for line in map(json.loads, self.body.splitlines()[1:]):
            entry = line["value"]
            data = hub.blobs[entry["oid"]] if line["key"] == "lfsFile" else base64.b64decode(entry["content"])
            files[entry["path"]] = data[::-1] if hub.corrupts(entry["path"]) else data
        if "create_pr" in self.path:
            hub.pull_requests[commit_of(files)] = files
        else:
            hub.repos[repo] = files
        url, oid = f"{hub.url}/{repo}", commit_of(files)
        self.reply({"commitUrl": f"{url}/commit/{oid}", "commitOid": oid, "pullRequestUrl": f"{url}/discussions/1"})


@contextmanager
def running_hub():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.02,), daemon=True).start()
        yield hub
        hub.shutdown()

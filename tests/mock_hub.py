"""As much of the Hub's HTTP interface as huggingface-hub needs to read and to commit, on loopback."""

import base64
import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_" + "a" * 34
CARD = b"---\nlicense: apache-2.0\nbase_model: org/base\n---\n# A model\n"  # all that publishing asks of one
REPO = r"([\w.-]+/[\w.-]+)"
# The status and headers for a repository that is not published, by its name.
REFUSALS = {
    "gated": (403, {"X-Error-Code": "GatedRepo"}),
    "missing": (404, {"X-Error-Code": "RepoNotFound"}),
    "busy": (429, {}),
}
# An answer in place of a status: the connection is closed at once, or halfway through the body, or after a silence.
DROPPED, CUT_SHORT, SILENT = "dropped", "cut short", "silent"
# The command, with a client that prints each wait of its backoff and does not sit through it.
WITHOUT_WAITING = """
import runpy, sys, time, types
from huggingface_hub.utils import _http
_http.time = types.SimpleNamespace(**vars(time) | {"sleep": lambda seconds: print("waits", seconds, file=sys.stderr)})
runpy.run_module("gptqkit", run_name="__main__")
"""


def is_large(name):
    """Whether the Hub keeps this file in LFS."""
    return name.endswith((".safetensors", ".bin"))


def git_blob_id(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def describe(name, data):
    """A file's metadata in a repository's listing."""
    entry = {"size": len(data), "blobId": git_blob_id(data)}
    if is_large(name):
        entry["lfs"] = {"sha256": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
    return entry


def commit_of(files):
    return hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()


class Hub(ThreadingHTTPServer):
    """The server, with the cache folder that its clients use."""

    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.cache = cache

        # What it holds
        self.repos = {}
        self.private = set()
        self.blobs = {}
        self.pull_requests = {}

        # What it has seen
        self.requests = []
        self.commits = 0
        self.tokens = set()
        self.weight_bytes_sent = 0
        self.waits = []  # the last command's, in seconds

        # How it misbehaves
        self.lists_sizes = True
        self.heeds_ranges = True
        self.ranges_to_fail = 0
        self.trouble = lambda request: None  # may give a status, DROPPED, CUT_SHORT or SILENT
        self.retry_after = None
        self.corrupted_file = None
        self.committed_meanwhile = {}  # files that someone else adds while an upload is under way

    def publish(self, repo, folder):
        self.repos[repo] = {path.name: path.read_bytes() for path in folder.iterdir()}

    def files(self, repo, revision):
        return self.pull_requests.get(revision) or self.repos[repo]

    def run(self, *arguments, **env):
        """Run gptqkit against this Hub. Returns its exit code and its JSON report."""
        settings = {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(self.cache),
            "HF_HUB_CACHE": str(self.cache / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
            "HF_TOKEN": TOKEN,
        }
        command = [sys.executable, "-c", WITHOUT_WAITING, *map(str, arguments), "--format", "json"]
        done = subprocess.run(command, env=os.environ | settings | env, capture_output=True, text=True, timeout=300)
        assert "Traceback" not in done.stderr, done.stderr
        assert TOKEN not in done.stdout + done.stderr
        self.waits = [float(seconds) for seconds in re.findall(r"waits ([\d.]+)", done.stderr)]
        return done.returncode, json.loads(done.stdout)


class Handler(BaseHTTPRequestHandler):
    """Answers one connection's requests."""

    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def reply(self, content, status=200, headers=None):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        for key, value in (headers or {}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.trouble == CUT_SHORT:
            data = data[: len(data) // 2]
            self.close_connection = True
        if self.command != "HEAD":
            self.wfile.write(data)

    def route(self):
        hub = self.server
        path = unquote(urlsplit(self.path).path)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.requests.append((self.command, path))
        self.trouble = hub.trouble(self)
        if self.trouble not in (None, CUT_SHORT):
            return self.fail()
        answers = {
            r"/api/repos/create": self.create,
            r"/api/validate-yaml": lambda: self.reply({}),
            r"/blobs/(\w+)": self.store_blob,
            rf"/api/models/{REPO}(?:/revision/(.+))?": self.info,
            rf"/api/models/{REPO}/tree/([^/]+)": self.tree,
            rf"/api/models/{REPO}/preupload/.+": self.upload_modes,
            rf"/api/models/{REPO}/commit/.+": self.commit,
            rf"/{REPO}\.git/info/lfs/objects/batch": self.batch,
            rf"/{REPO}/resolve/([^/]+)/(.+)": self.download,
        }
        for pattern, answer in answers.items():
            if match := re.fullmatch(pattern, path):
                hub.tokens.add(self.headers.get("Authorization"))
                if REPO in pattern and match[1] not in hub.repos:
                    return self.refuse(match[1])
                return answer(*match.groups())
        return self.reply({}, 404)

    do_GET = do_HEAD = do_POST = do_PUT = route  # noqa: N815

    def fail(self):
        if self.trouble == SILENT:
            self.rfile.read()  # until the client gives up
        if self.trouble in (DROPPED, SILENT):
            self.close_connection = True
        else:
            wait = self.server.retry_after
            self.reply({}, self.trouble, {"Retry-After": str(wait)} if wait else {})

    def refuse(self, repo):
        _, name = repo.split("/")
        status, headers = REFUSALS.get(name, REFUSALS["missing"])
        self.reply({}, status, headers)

    # Reading

    def info(self, repo, revision):
        if revision == "nowhere":
            return self.reply({}, 404, {"X-Error-Code": "RevisionNotFound"})
        files = self.server.files(repo, revision)
        siblings = []
        for name, data in files.items():
            metadata = describe(name, data) if self.server.lists_sizes else {}
            siblings.append({"rfilename": name} | metadata)
        private = repo in self.server.private
        return self.reply({"id": repo, "sha": commit_of(files), "private": private, "siblings": siblings})

    def tree(self, repo, revision):
        files = self.server.files(repo, revision).items()
        entries = [{"type": "file", "path": name, "size": len(data), "oid": git_blob_id(data)} for name, data in files]
        self.reply(entries)

    def download(self, repo, revision, name):
        hub = self.server
        files = hub.files(repo, revision)
        data = files[name]
        status = 200
        headers = {"ETag": f'"{hashlib.sha256(data).hexdigest()}"', "X-Repo-Commit": commit_of(files)}
        wanted = re.fullmatch(r"bytes=(?P<first>\d+)-(?P<last>\d+)", self.headers.get("Range", ""))
        if wanted and hub.ranges_to_fail:
            hub.ranges_to_fail -= 1
            return self.reply({}, 503)
        if wanted and hub.heeds_ranges:
            data = data[int(wanted["first"]) : int(wanted["last"]) + 1]
            status = 206
        if self.command == "GET" and is_large(name):
            hub.weight_bytes_sent += len(data)
        return self.reply(data, status, headers)

    # Committing

    def create(self):
        hub = self.server
        request = json.loads(self.body)
        repo = f"{request['organization']}/{request['name']}"
        answer = {"url": f"{hub.url}/{repo}"}
        if repo in hub.repos:
            return self.reply(answer, 409)
        hub.repos[repo] = {}
        if request.get("private") or request.get("visibility") == "private":
            hub.private.add(repo)
        return self.reply(answer)

    def upload_modes(self, repo):
        self.server.repos[repo].update(self.server.committed_meanwhile)
        modes = []
        for entry in json.loads(self.body)["files"]:
            mode = "lfs" if is_large(entry["path"]) else "regular"
            modes.append({"path": entry["path"], "uploadMode": mode, "shouldIgnore": False})
        self.reply({"files": modes})

    def batch(self, repo):
        blobs = json.loads(self.body)["objects"]
        for blob in blobs:
            blob["actions"] = {"upload": {"href": f"{self.server.url}/blobs/{blob['oid']}"}}
        self.reply({"transfer": "basic", "objects": blobs})

    def store_blob(self, oid):
        self.server.blobs[oid] = self.body
        self.reply({})

    def commit(self, repo):
        hub = self.server
        files = dict(hub.repos[repo])
        header, *operations = map(json.loads, self.body.splitlines())
        if header["value"].get("parentCommit") not in (None, commit_of(files)):
            return self.reply({"error": "A commit has happened since."}, 412)
        hub.commits += 1
        for operation in operations:
            entry = operation["value"]
            if operation["key"] == "deletedFile":
                del files[entry["path"]]
                continue
            data = hub.blobs[entry["oid"]] if operation["key"] == "lfsFile" else base64.b64decode(entry["content"])
            if entry["path"] == hub.corrupted_file:
                data = data[::-1]
            files[entry["path"]] = data
        oid = commit_of(files)
        if "create_pr" in self.path:
            hub.pull_requests[oid] = files
        else:
            hub.repos[repo] = files
        url = f"{hub.url}/{repo}"
        answer = {"commitUrl": f"{url}/commit/{oid}", "commitOid": oid, "pullRequestUrl": f"{url}/discussions/1"}
        return self.reply(answer)


@contextmanager
def running_hub(cache):
    """A Hub that serves until the block ends."""
    with Hub(cache) as hub:
        threading.Thread(target=hub.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        yield hub
        hub.shutdown()


def rules_in(report):
    """The rules that a JSON report names."""
    return {finding["rule"] for finding in report["findings"]}

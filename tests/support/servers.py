"""Local stand-ins for the Hub's and wandb's servers, for their real clients to talk to."""

import base64
import contextlib
import gzip
import hashlib
import http.server
import json
import os
import re
import sys
import threading
import time
from unittest import mock

import huggingface_hub

from support.faults import before_each_step

TOKEN = "hf_" + "t" * 34


class _Handler(http.server.BaseHTTPRequestHandler):
    def respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        if (reply := self.server.answer(self.path.partition("?")[0], body, self.headers)) is None:
            return  # the connection just closes
        status, content, *headers = reply
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in [("Content-Type", "application/json"), ("Content-Length", len(content)), *headers]:
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_HEAD = do_GET = do_POST = do_PUT = respond

    def log_message(self, *_):
        pass


class Server(http.server.ThreadingHTTPServer):
    """It serves within a `with` block. `answer` returns a status, JSON or bytes, and headers, or None to hang up."""

    def __init__(self, answer=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.answer = f"http://127.0.0.1:{self.server_port}", answer or self.answer

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Hub(Server):
    """One account, `me`. Weights go by LFS. A request whose path holds a key of `failures` gets that status."""

    def __init__(self):
        super().__init__()
        self.is_private, self.files, self.failures, self._blobs = {}, {}, {}, {}
        self.commits, self.refs, self.requests = {}, {}, []  # a commit's files; the commit of (repository, branch)

    def commit(self, name):
        commit = f"{len(self.commits) + 1:040x}"
        self.commits[commit], self.refs[name, "main"] = dict(self.files[name]), commit
        return commit

    def _download(self, name, revision, file):
        """Return a file, or without one the commit's description."""
        if (commit := self.refs.get((name, revision), revision)) not in self.commits:
            return 404, {}, ("X-Error-Code", "RevisionNotFound" if (name, "main") in self.refs else "RepoNotFound")
        if file is None:
            return 200, {"id": name, "sha": commit}
        if (content := self.commits[commit].get(file)) is None:
            return 404, {}, ("X-Error-Code", "EntryNotFound"), ("X-Repo-Commit", commit)
        return 200, content, ("X-Repo-Commit", commit), ("ETag", hashlib.sha256(content).hexdigest())

    def answer(self, path, body, headers):
        self.requests.append(path)
        if path.startswith("/blobs/"):
            self._blobs[path.removeprefix("/blobs/")] = body
            return 200, {}
        if headers.get("Authorization") != f"Bearer {TOKEN}":
            return 401, {"error": "Invalid credentials"}
        if status := next((status for part, status in self.failures.items() if part in path), None):
            return status, {"error": "Not now"}
        if path in ("/api/whoami-v2", "/api/validate-yaml"):
            return 200, {"name": "me"}
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization'] or 'me'}/{asked['name']}"
            status = 409 if name in self.is_private else 200
            self.is_private.setdefault(name, asked.get("visibility") == "private" or bool(asked.get("private")))
            return status, {"url": f"{self.url}/{name}"}
        if path.endswith("/info/lfs/objects/batch"):
            objects = json.loads(body)["objects"]
            return 200, {
                "objects": [x | {"actions": {"upload": {"href": f"{self.url}/blobs/{x['oid']}"}}} for x in objects]
            }
        if match := re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path):
            return self._download(*match.groups())
        name, action, revision = re.fullmatch(r"/api/models/([^/]+/[^/]+)/?([^/]*)/?([^/]*).*", path).groups()
        files = self.files.setdefault(name, {})
        if action == "revision":
            return self._download(name, revision, None)
        if action == "tree":
            files = self.commits.get(self.refs.get((name, revision), revision), files) if revision != "main" else files
            if path.endswith("/additional_chat_templates"):
                return 404, {}, ("X-Error-Code", "EntryNotFound")
            return 200, [{"type": "file", "path": file, "size": len(files[file]), "oid": "0" * 40} for file in files]
        if action == "preupload":
            modes = {
                x["path"]: "lfs" if x["path"].endswith(".safetensors") else "regular" for x in json.loads(body)["files"]
            }
            return 200, {"files": [{"path": x, "uploadMode": mode, "shouldIgnore": False} for x, mode in modes.items()]}
        if action == "commit":
            for kind, item in ((line["key"], line["value"]) for line in map(json.loads, body.splitlines())):
                if kind == "deletedFile":
                    del files[item["path"]]
                elif kind != "header":
                    files[item["path"]] = (
                        self._blobs[item["oid"]] if "oid" in item else base64.b64decode(item["content"])
                    )
            commit = self.commit(name)
            return 200, {"commitUrl": f"{self.url}/{name}/commit/{commit}", "commitOid": commit}
        return 200, {"id": name, "private": self.is_private[name], "sha": self.refs.get((name, "main"))}


@contextlib.contextmanager
def use_hub(world, run, url, token=TOKEN, cache=None):
    """The client has read HF_ENDPOINT long ago, on import."""
    settings = {"ENDPOINT": url, "HF_TOKEN_PATH": "/no token", "HF_HUB_OFFLINE": False}
    settings["HUGGINGFACE_CO_URL_TEMPLATE"] = url + "/{repo_id}/resolve/{revision}/{filename}"
    if cache:
        settings["HF_HUB_CACHE"] = str(cache)
    settings |= {"HF_HUB_DISABLE_XET": True, "HF_HUB_DISABLE_TELEMETRY": True}
    with (
        mock.patch.multiple(huggingface_hub.constants, **settings),
        mock.patch.object(huggingface_hub.hf_api.api, "endpoint", url),
        mock.patch("transformers.utils.hub._hf_api", None, create=True),  # a client that keeps its first endpoint
        mock.patch.dict(os.environ, HF_TOKEN=token, HUGGING_FACE_HUB_TOKEN=""),
    ):
        yield


class WandbServer(Server):
    """While `is_away()`, it hangs up on every request, and touches the file `missed`."""

    def __init__(self, missed):
        super().__init__()
        self.histories, self.resumed, self.is_away, self.missed = {}, [], lambda: False, missed

    def answer(self, path, body, headers):
        if self.is_away():
            return self.missed.touch()
        if path.endswith("/file_stream"):
            if chunk := json.loads(body).get("files", {}).get("wandb-history.jsonl"):
                start, lines = chunk["offset"], chunk["content"]
                self.histories[path.split("/")[-2]][start : start + len(lines)] = lines
        elif path == "/graphql":
            request = json.loads(body)
            return 200, {"data": self._query(request["query"], request.get("variables") or {})}
        return 200, {}

    def _query(self, query, variables):
        name, project = variables.get("name"), {"name": "shardtune", "entity": {"name": "me"}}
        if "upsertBucket" in query:
            if name:
                self.histories.setdefault(name, [])
            return {"upsertBucket": {"bucket": {"id": "1", "name": name, "project": project}, "inserted": True}}
        if "historyTail" in query and name in self.histories:
            self.resumed.append(name)
            lines = self.histories[name]
            bucket = {"name": name, "historyLineCount": len(lines), "historyTail": json.dumps(lines[-1:])}
            bucket |= {"logLineCount": 0, "eventsLineCount": 0, "eventsTail": "[]", "summaryMetrics": "{}"}
            return {"model": project | {"bucket": bucket | {"config": "{}", "wandbConfig": '{"t": 1}'}}}
        if "createRunFiles" in query:
            files = [{"name": file, "uploadUrl": f"{self.url}/upload"} for file in variables["files"]]
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}
        return {"viewer": {"id": "1", "entity": "me", "username": "me"}}


@contextlib.contextmanager
def use_wandb(world, run, url, missed=None):
    """Log in to the stand-in. With `missed`, step 3 waits until a request has gone unanswered."""

    def wait(step):
        deadline = time.monotonic() + 240
        while missed and step.number == 3 and not missed.exists():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    def forget():  # wandb reads its variables once
        if "wandb" in sys.modules:
            sys.modules["wandb"].teardown()

    variables = {"WANDB_BASE_URL": url, "WANDB_API_KEY": "k" * 40, "WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL": "0.1"}
    forget()
    with mock.patch.dict(os.environ, variables), before_each_step(wait):
        try:
            yield
        finally:
            forget()

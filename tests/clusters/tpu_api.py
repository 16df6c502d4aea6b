"""A mock of the Cloud TPU API, for the real gcloud. Its state is a JSON file, which tests read and change.

Each slice is two workers, at the addresses of `clusters.sshd`.
"""

import json
import re
import sys
import urllib.parse
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

_ADDRESS = "127.0.0.1:9025"
_WORKERS = [{"ipAddress": one, "accessConfig": {"externalIp": one}} for one in ("127.0.0.1", "127.0.0.2")]


class Cloud:
    """slices: each queued resource's state. nodes: TPUs of the user's own. refuse: an error for each create."""

    def __init__(self, file):
        self.file = Path(file)

    def read(self):
        return json.loads(self.file.read_text())

    def change(self, **changes):
        (partial := self.file.with_suffix(".partial")).write_text(json.dumps(self.read() | changes))
        partial.replace(self.file)

    def reset(self):
        self.file.write_text(json.dumps({"slices": {}, "nodes": [], "refuse": None, "born": "ACTIVE", "calls": []}))


def start(site):
    from clusters.site import until

    (cloud := Cloud(site.folder / "cloud.json")).reset()
    site.environment |= {
        "CLOUDSDK_CONFIG": str(site.folder / "home" / "gcloud"),
        "CLOUDSDK_CORE_PROJECT": "paying",
        "CLOUDSDK_AUTH_DISABLE_CREDENTIALS": "true",
        "CLOUDSDK_COMPONENT_MANAGER_DISABLE_UPDATE_CHECK": "true",
        "CLOUDSDK_CORE_DISABLE_USAGE_REPORTING": "true",
        "CLOUDSDK_API_ENDPOINT_OVERRIDES_TPU": f"http://{_ADDRESS}/",
        "CLOUDSDK_API_ENDPOINT_OVERRIDES_COMPUTE": f"http://{_ADDRESS}/compute/v1/",
        "USER": "root",
    }
    key = Path(site.environment["HOME"], ".ssh", "google_compute_engine.pub")
    site.start("tpu-api", sys.executable, "-P", __file__, cloud.file, key)
    until(lambda: "up" in (site.folder / "tpu-api.log").read_text(), 30, site.said)
    return cloud


def _error(code, status, message):
    return code, {"error": {"code": code, "status": status, "message": message}}


def _answer(cloud, key, method, url, body):
    state, query = cloud.read(), dict(urllib.parse.parse_qsl(url.query))
    if url.path.startswith("/compute/"):
        keys = [{"key": "ssh-keys", "value": f"root:{key.read_text().strip()} root"}]
        return 200, {"name": "paying", "commonInstanceMetadata": {"items": keys}}
    parent, kind, name = re.fullmatch(r"/v2/(projects/[^/]+/locations/[^/]+)/(\w+)/?(.*)", url.path).groups()
    done, slices = {"name": f"{parent}/operations/1", "done": True, "response": {}}, state["slices"]
    if kind == "operations":
        return 200, done
    if kind == "queuedResources" and method == "POST":
        if state["refuse"]:
            return _error(*state["refuse"])
        name = query["queuedResourceId"]
        if name in slices:
            return _error(409, "ALREADY_EXISTS", f"{name} already exists")
        cloud.change(slices=slices | {name: state["born"]}, calls=[*state["calls"], ["create", parent, body]])
        return 200, done
    if kind == "queuedResources" and name in slices and method == "DELETE":
        left = {other: value for other, value in slices.items() if other != name}
        cloud.change(slices=left, calls=[*state["calls"], ["delete", parent, query.get("force")]])
        return 200, done
    if kind == "queuedResources" and name in slices:
        failure = {"failedData": {"error": {"message": "Quota limit 'TPUV6EPerProjectPerZone' has been exceeded."}}}
        return 200, {"name": name, "state": {"state": slices[name], **(failure if slices[name] == "FAILED" else {})}}
    if kind == "nodes" and method == "GET" and (name in state["nodes"] or slices.get(name) == "ACTIVE"):
        number = str(len(state["calls"]))
        return 200, {"name": name, "id": number, "state": "READY", "apiVersion": "V2", "networkEndpoints": _WORKERS}
    return _error(404, "NOT_FOUND", f"Resource '{parent}/{kind}/{name}' was not found")


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        code, answer = _answer(
            Cloud(sys.argv[1]), Path(sys.argv[2]), self.command, urllib.parse.urlsplit(self.path), body
        )
        self.send_response(code)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_POST = do_DELETE = do_GET


if __name__ == "__main__":
    server = HTTPServer((_ADDRESS.split(":")[0], int(_ADDRESS.split(":")[1])), _Handler)
    print("up", flush=True)
    server.serve_forever()

"""A mock of the Hugging Face hub: `python hub.py FOLDER PORT` serves FOLDER/OWNER/NAME and FOLDER/datasets/OWNER/NAME.

It writes each request to FOLDER/requests.
"""

import hashlib
import json
import re
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "c" * 40


class Handler(BaseHTTPRequestHandler):
    def answer(self, status, content=b"", **headers):
        self.send_response(status)
        for name, value in {"X-Repo-Commit": COMMIT, "Content-Length": len(content), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def file(self, file):
        if not file.is_file():
            return self.answer(404, **{"X-Error-Code": "EntryNotFound"})
        content = file.read_bytes()
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.answer(206, content[int(span[1]) : int(span[2]) + 1])
        return self.answer(200, content, ETag=hashlib.sha1(content).hexdigest())

    def api(self, kind, repo, route, inside):
        folder = ROOT / ("datasets" if kind == "datasets" else "") / repo
        files = [
            {"type": "file", "path": file.name, "size": file.stat().st_size, "oid": "0" * 40}
            for file in sorted(folder.iterdir())
        ]
        if route == "paths-info":
            wanted = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            return self.answer(200, json.dumps([file for file in files if file["path"] in wanted]).encode())
        if route == "tree":
            return self.file(folder / "absent") if inside else self.answer(200, json.dumps(files).encode())
        about = {"id": repo, "sha": COMMIT, "siblings": [{"rfilename": file["path"]} for file in files]}
        return self.answer(200, json.dumps(about).encode())

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        with open(ROOT / "requests", "a") as log:
            print(self.command, path, file=log)
        if found := re.fullmatch(r"/api/(models|datasets)/([^/]+/[^/]+)(?:/([^/]+)/[^/]+(/.+)?)?", path):
            return self.api(*found.groups())
        return self.file(ROOT / re.sub(r"/resolve/[^/]+", "", path[1:]))

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    ROOT = Path(sys.argv[1])
    server = ThreadingHTTPServer(("127.0.0.1", int(sys.argv[2])), Handler)
    print("up", flush=True)
    server.serve_forever()

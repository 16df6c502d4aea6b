"""gcp-storage-emulator and moto, each with a bucket named `bucket`. They drop every request while a file exists."""

import contextlib
import json
import logging
import os
import subprocess
import sys
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

_GCS, _S3 = "127.0.0.1:9023", "127.0.0.1:9024"
ENVIRONMENT = {
    **dict.fromkeys(["STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"], f"http://{_GCS}"),
    **dict.fromkeys(["GCE_METADATA_ROOT", "GCE_METADATA_HOST", "GCE_METADATA_IP"], _GCS),
    **dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "GOOGLE_AUTH_TOKEN_FOR_TESTING"], "test"),
    **dict.fromkeys(["NO_GCE_CHECK", "AWS_EC2_METADATA_DISABLED"], "true"),
    "TENSORSTORE_GCS_BACKEND": "gcs",
    "FSSPEC_GCS": json.dumps({"token": "anon", "project": "test"}),
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    "AWS_ENDPOINT_URL": f"http://{_S3}",
    "AWS_DEFAULT_REGION": "us-east-1",
}


@contextlib.contextmanager
def servers(enter: Sequence[str], outage: Path) -> Iterator[None]:
    packages = Path(sys.prefix, "servers")
    assert packages.is_dir(), "scripts/test --all and scripts/soak install the servers"
    environment = os.environ | ENVIRONMENT | {"PYTHONPATH": str(packages)}
    command = [*enter, sys.executable, __file__, str(outage)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as process:
        assert process.stdout and process.stdout.readline(), "the storage servers did not start"
        yield


def _serve(outage: Path) -> None:
    import socketserver

    from gcp_storage_emulator.server import create_server
    from gcp_storage_emulator.storage import Storage
    from moto.server import ThreadedMotoServer
    from werkzeug.serving import WSGIRequestHandler

    def verify(*_: Any) -> bool:
        return not outage.exists()

    logging.disable(logging.ERROR)
    WSGIRequestHandler.protocol_version = "HTTP/1.0"  # A connection for each request, so an outage begins at once.
    socketserver.BaseServer.verify_request = verify  # type: ignore[method-assign, assignment]
    socketserver.BaseServer.handle_error = verify  # type: ignore[method-assign, assignment]
    socketserver.TCPServer.request_queue_size = 512
    Storage._write_config_to_file = verify  # It would write out all that it knows after each request.
    create_server("127.0.0.1", int(_GCS.split(":")[1]), in_memory=True, default_bucket="bucket").start()
    ThreadedMotoServer("127.0.0.1", int(_S3.split(":")[1]), verbose=False).start()
    urllib.request.urlopen(urllib.request.Request(f"http://{_S3}/bucket", method="PUT"))
    print("up", flush=True)
    sys.stdin.read()
    os._exit(0)


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))

"""Files at a URL, through fsspec. A failed call is retried, and an outage is never mistaken for a missing file."""

import errno
import hashlib
import io
import logging
import os
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from easylaunch.credentials import URLS_VARIABLE, lacks_secret, redacted, revealed
from easylaunch.errors import AccessRefused, StorageError, UsageError, first_line
from easylaunch.io.atomic import atomic_write

T = TypeVar("T")

PAUSES: tuple[float, ...] = (0.5, 2, 8, 20)
"""Seconds between the retries of one call, on top of the client's own quick retries."""
_EXTRAS = {"gs": "gcs", "gcs": "gcs", "s3": "s3", "s3a": "s3"}
_BLOCK = 1 << 22


def retried(name: str, request: Callable[[], T]) -> T:
    """Calls `request`, and retries if it fails. An error that a retry cannot fix is raised at once."""
    pauses = iter(PAUSES)
    is_secret = redacted(name) != name
    name = redacted(name)
    while True:
        try:
            return request()
        except Exception as error:  # Each client has errors of its own.
            # fsspec's HTTP client raises FileNotFoundError for any failure. The real error is its cause.
            cause = error.__cause__ if isinstance(error, FileNotFoundError) and name.startswith("http") else None
            fault = cause or error
            reason = f"{type(fault).__name__}: {first_line(fault)}"
            status = getattr(fault, "status", None) or getattr(fault, "code", None)
            is_local = getattr(fault, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            shown = None if is_secret else error  # A traceback would show the client's own message.
            if isinstance(fault, PermissionError) or status in (401, 403) or "Credentials" in reason:
                raise AccessRefused(f"{name}: access is refused ({reason}). Check your credentials.") from shown
            if isinstance(fault, FileNotFoundError) or type(fault) is ValueError or status in (404, 410) or is_local:
                raise
            if (pause := next(pauses, None)) is None:
                raise StorageError(f"{name} is out of reach ({reason}). Run the command again.") from shown
        logging.getLogger("storage").warning(f"{name} has failed ({reason}). Trying again in {pause:g} s.")
        time.sleep(pause)


class Remote:
    """A file at a URL, or the folder of all the files under that prefix. Only `glob` treats the URL as a pattern."""

    def __init__(self, url: str) -> None:
        self.url = url

    def __truediv__(self, name: str) -> "Remote":
        return Remote(f"{self.url.rstrip('/')}/{name}")

    def _call(self, action: Callable[[Any, str], T]) -> T:
        import fsspec

        if lacks_secret(url := revealed(self.url)):
            advice = (
                f"Give the whole URL again: as that setting's flag, or as the only one that fits in {URLS_VARIABLE}."
            )
            raise UsageError(f"{url} was stored without its password or token. {advice}")
        scheme = url.split("://")[0].lower()
        try:
            fsspec.get_filesystem_class(scheme)
        except (ImportError, ValueError) as error:
            advice = f"Run `pip install 'easylaunch[{_EXTRAS[scheme]}]'`." if scheme in _EXTRAS else f"{error}."
            raise UsageError(f"{self.url}: there is no client for {scheme}://. {advice}") from None
        # What others write to a bucket must show at once.
        options = {"use_listings_cache": False} if scheme in _EXTRAS else {}
        try:
            return retried(url, lambda: action(*fsspec.core.url_to_fs(url, **options)))
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, "There is no such file or bucket", redacted(url)) from None
        except ValueError as error:
            raise UsageError(f"{self.url} is refused ({error}). Check the URL.") from None

    def about(self) -> dict[str, Any] | None:
        """The file's metadata from fsspec, or None if nothing is there."""
        try:
            return dict(self._call(lambda system, path: system.info(path)))
        except FileNotFoundError:
            return None

    def storage_layout(self) -> dict[str, Any]:
        """A Cloud Storage bucket's layout. Unlike its other metadata, anyone who may list its objects may read this."""
        return dict(self._call(lambda system, path: system.call("GET", "b/{}/storageLayout", path, json_out=True)))

    def size(self) -> int | None:
        return self._call(lambda system, path: system.info(path)).get("size")

    def _listed(self, listing: Callable[[Any, str], dict[str, Any]]) -> dict[str, int]:
        def sizes(system: Any, path: str) -> dict[str, int]:
            # A bucket may hold an empty object as a folder's marker.
            found = {name: one for name, one in listing(system, path).items() if not name.endswith("/")}
            start = f"{self.url.split('://')[0]}://"
            return {start + name: one["size"] for name, one in sorted(found.items()) if one["type"] == "file"}

        try:
            return self._call(sizes)
        except FileNotFoundError:
            return {}

    def files(self) -> dict[str, int]:
        """Maps URL to size, for this file or for every file under this folder at any depth."""
        return self._listed(lambda system, path: system.find(path, detail=True))

    def glob(self) -> dict[str, int]:
        return self._listed(lambda system, path: system.glob(path, detail=True))

    def names(self) -> list[str]:
        def inside(system: Any, path: str) -> list[str]:
            found = {name.rstrip("/") for name in system.ls(path, detail=False)} - {path.rstrip("/")}
            return sorted(map(os.path.basename, found))

        try:
            return self._call(inside)
        except FileNotFoundError:
            return []

    def read(self, start: int | None = None, end: int | None = None) -> bytes:
        options = {"cache_type": "none"} if self.url.startswith("hf://") else {}  # Turns off read-ahead.
        return bytes(self._call(lambda system, path: system.cat_file(path, start=start, end=end, **options)))

    def open(self, size: int) -> io.BufferedReader:
        return io.BufferedReader(_Ranges(self, size), _BLOCK)

    def write(self, content: bytes) -> None:
        self._call(lambda system, path: system.pipe_file(path, content))

    def put(self, file: Path) -> None:
        self._call(lambda system, path: system.put_file(str(file), path))

    def get(self, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        self._call(lambda system, path: system.get_file(path, str(target)))

    def copy(self, target: "Remote") -> None:
        self._call(lambda system, path: system.cp_file(path, system._strip_protocol(target.url)))

    def remove(self) -> None:
        try:
            self._call(lambda system, path: system.rm_file(path))
        except FileNotFoundError:  # An earlier try may have gone through.
            return

    def download(self, cache: Path) -> Path:
        """Returns a cached local copy. It is fetched again if the file's metadata has changed, or shows no version."""
        metadata = self._call(lambda system, path: system.info(path))
        version = {name: str(value) for name, value in sorted(metadata.items()) if name not in ("url", "name")}
        versioned = any(word in name.lower() for name in version for word in ("etag", "modified", "mtime", "hash"))
        target = cache / "downloads" / hashlib.sha256(repr((self.url, version)).encode()).hexdigest()
        if not (versioned and target.exists()):
            with atomic_write(target) as partial:
                self.get(partial)
        return target


class _Ranges(io.RawIOBase):
    """A seekable remote file. Each read is a separate range request, so a broken connection costs only one block."""

    def __init__(self, remote: Remote, size: int) -> None:
        self._remote, self._size, self._position = remote, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if (count := min(len(buffer), self._size - self._position)) <= 0:
            return 0
        block = self._remote.read(self._position, self._position + count)
        if len(block) != count:
            raise OSError(errno.EIO, "it has changed, or its server cannot send a part of a file")
        buffer[:count] = block
        self._position += count
        return count


def each(call: Callable[[T], Any], items: Iterable[T]) -> list[Any]:
    """Maps `call` over `items` in parallel threads. The first failure cancels the calls that have not begun."""
    pool = ThreadPoolExecutor(8, "storage")
    try:
        return list(pool.map(call, items))
    finally:
        pool.shutdown(cancel_futures=True)

"""A job's folder: a file of outputs for each item, and what they were made with.

The results are their own record of progress. One exists whole or not at all, so no kill can leave
a list of finished items that disagrees with them.
"""

import contextlib
import hashlib
import json
import os
import shutil
import sys
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from lamella.batch.items import JOB_FILE
from lamella.errors import InputError
from lamella.files import replacing, write_npz
from lamella.graph import Array

FAILURES_FILE = "failures.jsonl"
_DRAFTS = ".unfinished"
_LONGEST_NAME = 255


class Item(NamedTuple):
    """An input file, where its result goes, and a mark that changes with the file or the job."""

    path: Path
    target: Path
    stamp: bytes


class Results:
    def __init__(self, folder: Path, root: Path, settings: Mapping[str, Any]) -> None:
        text = json.dumps(settings)
        self.folder, self.root, self.settings = folder, root, json.loads(text)
        self.key = hashlib.sha256(text.encode()).hexdigest()[:16]

    def check(self) -> None:
        """Refuse a folder whose results another job made, since resuming would mix the two."""
        try:
            earlier = json.loads((self.folder / JOB_FILE).read_bytes())
            root = Path(earlier["inputs"])
            changed = [key for key, value in self.settings.items() if earlier[key] != value]
        except FileNotFoundError:
            return
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"cannot use {self.folder} for the results: {error}") from None
        if self.root.is_relative_to(root):
            self.root = root  # A part of the same inputs keeps the names that it had.
        else:
            changed.append(f"folder of inputs, {root}")
        if changed and any(self.folder.rglob("*.npz")):
            raise InputError(
                f"{self.folder} holds results for another {' and '.join(changed)}; "
                "choose a new folder, or delete that one"
            )

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Hold the folder for this job alone, and clear away what a killed one left."""
        drafts = self.folder / _DRAFTS
        with contextlib.ExitStack() as stack:
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(_locked(self.folder))
                self.check()
                drafts.mkdir(exist_ok=True)
                stack.callback(shutil.rmtree, drafts, ignore_errors=True)
                (self.folder / FAILURES_FILE).unlink(missing_ok=True)
            except OSError as error:
                raise InputError(f"cannot save to {self.folder}: {error.strerror}") from None
            record = {"inputs": str(self.root), **self.settings}
            with replacing(self.folder / JOB_FILE, drafts) as file:
                file.write(f"{json.dumps(record, indent=2)}\n".encode())
            yield

    def item(self, path: Path) -> Item:
        """The whole name stays, so that cat.jpg and cat.png have a result each."""
        target = self.folder / f"{path.relative_to(self.root)}.npz"
        try:
            status = path.stat()
        except OSError:
            return Item(path, target, b"missing")
        return Item(path, target, f"{self.key} {status.st_size} {status.st_mtime_ns}".encode())

    def has(self, item: Item) -> bool:
        """Whether there is a whole result, made from the file as it is now."""
        try:
            with zipfile.ZipFile(item.target) as archive:
                return archive.comment == item.stamp
        except (OSError, zipfile.BadZipFile):
            return False

    def obstacle(self, item: Item) -> str | None:
        """Why this one item could not be saved. Any other failure to save ends the job."""
        if len(os.fsencode(item.target.name)) > _LONGEST_NAME:
            return f"the name of {item.path} is too long to add .npz to; shorten it"
        return None

    def save(self, item: Item, outputs: Mapping[str, Array]) -> None:
        try:
            item.target.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot save to {item.target}: {error.strerror}") from None
        with replacing(item.target, self.folder / _DRAFTS) as file:
            write_npz(file, outputs, item.stamp)

    def record_failure(self, item: Item, reason: str) -> None:
        with contextlib.suppress(OSError):
            item.target.unlink()  # It would be the result of what the file once held.
        try:
            with (self.folder / FAILURES_FILE).open("a", encoding="utf-8") as log:
                log.write(json.dumps({"file": str(item.path), "error": reason}) + "\n")
        except OSError as error:
            raise InputError(f"cannot save to {self.folder}: {error.strerror}") from None


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """A lock that ends with its process, where the system and the file system have such locks."""
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"another job is writing to {folder}; let it finish") from None
            except OSError:
                pass
        yield

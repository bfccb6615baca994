"""Puts a checkpoint's files in a folder, either all of them or none that a reader would open.

The files are written in a hidden folder, under names that no reader looks for, and then moved out.
`config.json` moves last, and every reader needs it. The folder itself is not renamed into place,
because it may hold other files, or be a mount point.
"""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

CONFIG = "config.json"
_HIDDEN = ".unfinished-save-"
_SUFFIX = ".part"
_MOVING = "moving"  # Lists the files that may have left the hidden folder.
# The last two would change what readers make of the new files.
_CHECKPOINT_FILES = (
    *(CONFIG, "*.safetensors", "*.safetensors.index.json", "pytorch_model*.bin"),
    *("*quant*_config.json", "adapter_config.json"),
)


class Stage:
    """The hidden folder of one save."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        with (self.path / f"{name}{_SUFFIX}").open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())  # Some file systems report a full disk only now.

    def publish(self) -> None:
        folder = self.path.parent
        check_is_free(folder)  # Another program may have been faster.
        names = sorted({part.stem for part in self.path.iterdir()} - {CONFIG})
        (self.path / _MOVING).write_text("\n".join(names))
        for name in (*names, CONFIG):
            os.replace(self.path / f"{name}{_SUFFIX}", folder / name)

    def strays(self) -> set[Path]:
        """The files that moved out, if `config.json` did not follow them."""
        folder, listing = self.path.parent, self.path / _MOVING
        if (folder / CONFIG).exists() or not listing.exists():
            return set()
        names = listing.read_text().splitlines()
        return {path for path in folder.iterdir() if path.name in names}

    def remove(self) -> None:
        for path in self.strays():
            path.unlink()
        shutil.rmtree(self.path, ignore_errors=True)


def check_is_free(folder: Path) -> None:
    """What a killed save left behind does not count."""
    if folder.exists() and not folder.is_dir():
        raise FileExistsError(f"{folder} is a file. Pass a folder, which need not exist yet.")
    found = {path for pattern in _CHECKPOINT_FILES for path in folder.glob(pattern)}
    if found := found.difference(*(stage.strays() for stage in _stages_in(folder))):
        raise FileExistsError(
            f"{folder} already holds a checkpoint, or a part of one: {min(found).name}. Save to "
            "another folder, or delete the old files first."
        )


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Stage]:
    """Publishes the files that the block creates, unless it raises."""
    check_is_free(folder)
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    # If one of these saves is still running, it now fails, so two never mix their files.
    for earlier in _stages_in(folder):
        earlier.remove()
    stage = Stage(Path(tempfile.mkdtemp(prefix=_HIDDEN, dir=folder)))
    try:
        yield stage
        stage.publish()
    finally:
        stage.remove()
        if is_new and not any(folder.iterdir()):
            folder.rmdir()


def _stages_in(folder: Path) -> list[Stage]:
    return [Stage(path) for path in folder.glob(f"{_HIDDEN}*")]

"""`save_tuning` and `load_tuning`."""

import os
import shutil
import uuid
import warnings
from pathlib import Path

import jax

from jax_ltgemm._backends import devices
from jax_ltgemm._tuning import format as file_format
from jax_ltgemm._tuning.format import Entry, key_of

# Every entry that was loaded, whether or not this process can use it.
_loaded: dict[str, Entry] = {}


def save_tuning(path: str | os.PathLike[str]) -> None:
    """Writes this process's tuned choices of algorithm, and every entry that it loaded, as JSON.

    A choice is made when its product first runs, so this waits for the work that the GPUs have been
    given. An existing file is replaced, whole or not at all: to add to one, load it first.

    Raises:
        OSError: The file cannot be written.
        ValueError: It would be larger than 32 MiB, which is about 40,000 entries.
    """
    entries = _loaded | {key_of(entry): entry for entry in _choices()}
    try:
        content = file_format.write(entries.values())
    except ValueError as error:
        raise ValueError(f"Cannot save {path}: {error}.") from None
    _replace(Path(path), content)


def load_tuning(path: str | os.PathLike[str]) -> None:
    """Makes the choices in a file of `save_tuning`, so that their products are not timed.

    Call it before they first run. Entries for another GPU or cuBLAS are not used, but are saved
    again. It warns of an entry that differs from a choice already made, which is kept, and of one
    whose algorithm fails cuBLASLt's check or a guard. It starts JAX's backend.

    Raises:
        OSError: The file cannot be read.
        ValueError: Its content is wrong, its format is newer than this release, or it is larger
            than 32 MiB. Nothing is then loaded.
    """
    with Path(path).open("rb") as file:
        content = file.read(file_format.MOST_BYTES + 1)
    try:
        entries = file_format.read(content)
    except ValueError as error:
        raise ValueError(f"Cannot load {path}: {error}.") from None

    gpus = {_setting(gpu): gpu for gpu in devices.gpus()}
    refusals = []
    for entry in entries:
        earlier = _loaded.setdefault(key_of(entry), entry)
        if gpu := gpus.get((entry["gpu"], entry["multiprocessors"], entry["cublas"])):
            adopt = devices.open_extension(gpu).adopt
            reason = adopt(gpu.local_hardware_id, entry["problem"], entry["algorithm"])
        else:
            reason = "another algorithm was loaded before" if earlier != entry else ""
        if reason:
            refusals.append("{m} x {n} x {k}: ".format(**entry["problem"]) + reason)
    if refusals:
        warnings.warn(
            f"{len(refusals)} of the {len(entries)} entries in {path} will not be used, so results "
            f"may differ from those of the process that saved it. The first is {refusals[0]}.",
            stacklevel=2,
        )


def _setting(gpu: jax.Device) -> tuple[str, int, str]:
    """The model, multiprocessor count and cuBLAS version that an entry for this GPU must have."""
    name, multiprocessors = devices.open_extension(gpu).model(gpu.local_hardware_id)
    return name, multiprocessors, _cublas()


def _choices() -> list[Entry]:
    if not devices.gpus():
        return []
    # A GPU runs programs in order, so every earlier one has made its choices when this one ends.
    with jax.set_mesh(None):
        jax.block_until_ready([-jax.device_put(1, gpu) for gpu in devices.gpus()])
    choices, cublas = devices.open_extension(devices.gpus()[0]).choices(), _cublas()
    return [
        {"gpu": name, "multiprocessors": count, "cublas": cublas}
        | {"problem": problem, "algorithm": algorithm}
        for (name, count), problem, algorithm, _ in choices
    ]


def _cublas() -> str:
    return devices.dotted(devices.current_device().cublas)


def _replace(path: Path, content: bytes) -> None:
    target = path.resolve()  # A link stays a link.
    if target.exists() and not target.is_file():
        raise OSError(f"Cannot save {path}: it is not a regular file.")
    draft = target.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        if draft.exists():
            draft.unlink()

"""`save_tuning` and `load_tuning`."""

import codecs
import concurrent.futures
import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import jax_ltgemm as lt
from jax_ltgemm._backends import devices
from jax_ltgemm._tuning import files as tuning_files
from tests.support.choices import choices_for, run_python
from tests.support.lowered import candidates_of
from tests.support.oracle import BF16, check, jitted, normal, operands

# Written on an H100 by `python -m tests.support.processes.tuned_bits --save`. It must always load.
VERSION_1 = Path(__file__).parents[1] / "tuning_v1.json"


def entries_of(path):
    return json.loads(path.read_text())["entries"]


@pytest.fixture(autouse=True)
def nothing_loaded():
    with mock.patch.dict(tuning_files._loaded, clear=True):
        yield


@pytest.fixture
def no_gpu():
    with mock.patch.object(devices, "gpus", list):
        yield


@pytest.fixture
def saved(tmp_path):
    """Gives the entries that a save writes."""

    def save():
        lt.save_tuning(tmp_path / "saved.json")
        return entries_of(tmp_path / "saved.json")

    return save


@pytest.fixture
def load(tmp_path):
    def load(*entries):
        file = {"format": "jax_ltgemm tuning", "version": 1, "entries": entries}
        (tmp_path / "given.json").write_text(json.dumps(file))
        lt.load_tuning(tmp_path / "given.json")

    return load


@pytest.mark.parametrize(
    "respell",
    [
        lambda text: text,
        lambda text: codecs.BOM_UTF8 + text.replace(b"\n", b"\r\n"),
        lambda text: json.dumps(json.loads(text), indent="\t", sort_keys=True).encode(),
    ],
    ids=["as saved", "from Windows", "reformatted"],
)
def test_version_1_opens_whole(no_gpu, tmp_path, saved, respell):
    (tmp_path / "old.json").write_bytes(respell(VERSION_1.read_bytes()))
    lt.load_tuning(str(tmp_path / "old.json"))
    assert saved() == entries_of(VERSION_1) != []


def test_files_add_up_and_the_first_entry_stands(no_gpu, load, saved):
    first = entries_of(VERSION_1)[0]
    other_library = first | {"cublas": "99.0.0"}
    load(first)
    load(first, other_library)
    with pytest.warns(UserWarning, match=r"1 of the 1 entries in .*given.json.*loaded before"):
        load(first | {"algorithm": first["algorithm"] | {"tile": 1}})
    assert sorted(saved(), key=lambda entry: entry["cublas"]) == [first, other_library]


def last_changed(old, new):
    return lambda text: new.join(text.rsplit(old, 1))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: b"", "not JSON"),
        (lambda text: text[:-20], "not JSON"),
        (lambda text: b"\x89PNG" + text, "not JSON"),
        (lambda text: b"[" * 100_000, "not JSON"),
        (lambda text: b"[]", "save_tuning did not write it"),
        (lambda text: text + b" " * 2**25, "larger than 32 MiB"),
        (last_changed(b'"version": 1', b'"version": 2'), "format version 2.*Upgrade"),
        (last_changed(b'"version": 1', b'"version": "1"'), "version is '1'"),
        (last_changed(b'"batch": 1', b'"batch": 0'), r"entries\[\d\].problem.batch is 0"),
        (last_changed(b'"batch": 1', b'"batch": true'), "batch is True, but must be an integer"),
        (last_changed(b'"batch": 1, ', b""), "lacks the field 'batch'"),
        (last_changed(b'"batch": 1', b'"batch": 1, "batch": 2'), "'batch' twice"),
        (last_changed(b'"tile"', b'"tiles"'), "algorithm has the unknown field 'tiles'"),
        (last_changed(b'"alignment": 16', b'"alignment": 3'), "alignment is 3.*one of"),
        (last_changed(b'"sm_count": 0', b'"sm_count": 1'), "sm_count is 1"),
        (last_changed(b'"32F"', b'"31F"'), "compute is '31F'"),
    ],
)
def test_bad_content_is_named_and_changes_nothing(no_gpu, tmp_path, saved, spoil, message):
    (tmp_path / "bad.json").write_bytes(spoil(VERSION_1.read_bytes()))
    with pytest.raises(ValueError, match=f"Cannot load .*bad.json: .*{message}"):
        lt.load_tuning(tmp_path / "bad.json")
    assert saved() == []


def test_a_file_may_not_contradict_itself(no_gpu, load):
    first = entries_of(VERSION_1)[0]
    with pytest.raises(ValueError, match=r"entries\[1\] gives an earlier"):
        load(first, first | {"algorithm": first["algorithm"] | {"tile": 1}})


@pytest.mark.parametrize("function", [lt.load_tuning, lt.save_tuning])
def test_a_missing_directory_is_an_os_error(no_gpu, tmp_path, function):
    with pytest.raises(FileNotFoundError, match=r"nowhere/tuning\.json"):
        function(tmp_path / "nowhere" / "tuning.json")


def test_a_save_keeps_the_mode_and_replaces_only_a_file(no_gpu, tmp_path):
    (path := tmp_path / "tuning.json").touch(0o600)
    lt.save_tuning(path)
    assert path.stat().st_mode & 0o777 == 0o600 and entries_of(path) == []
    with pytest.raises(OSError, match="not a regular file"):
        lt.save_tuning(tmp_path)


def test_a_save_that_fails_leaves_the_old_file(no_gpu, tmp_path):
    (path := tmp_path / "tuning.json").write_text("old")
    full = mock.patch("os.fsync", side_effect=OSError(28, "No space left on device"))
    with full, pytest.raises(OSError, match="No space left"):
        lt.save_tuning(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


@pytest.mark.gpu
def test_other_processes_give_the_same_bits(tmp_path):
    def run(*arguments, flags=""):
        result = run_python(
            "-W",
            "error::UserWarning",
            "-m",
            "tests.support.processes.tuned_bits",
            *arguments,
            XLA_FLAGS=flags,
        )
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    path, deterministic = str(tmp_path / "tuning.json"), "--xla_gpu_deterministic_ops=true"
    with concurrent.futures.ThreadPoolExecutor() as pool:
        untimed = pool.submit(run, flags=deterministic)
        tuned = run("--save", path)
        loaded = [pool.submit(run, "--load", path, flags=flags) for flags in ("", deterministic)]
    assert "timed" in tuned["origins"]
    assert [each.result() for each in loaded] == [tuned | {"origins": ["loaded"]}] * 2
    assert untimed.result() == tuned | {"tuned": tuned["untuned"], "origins": ["first"]}


def entry_for(saved, m, n, k):
    (entry,) = (x for x in saved() if [x["problem"][name] for name in "mnk"] == [m, n, k])
    return entry


@pytest.mark.gpu
def test_the_loaded_algorithm_is_the_one_that_runs(load, saved):
    # Float32's candidates split K in different ways, so their bits tell them apart.
    arguments = {"a": normal((40, 16384)), "b": normal((16384, 72)), "precision": "highest"}
    jitted(lt.gemm, **arguments).block_until_ready()
    entry, results = entry_for(saved, 40, 72, 16384), set()
    for index, candidate in enumerate(candidates_of(**arguments)):
        limit = 2**25 + 256 * (index + 1)  # Each limit makes a problem of its own.
        problem = entry["problem"] | {"workspace_limit": limit}
        load(entry | {"problem": problem, "algorithm": candidate.configuration})
        loaded = jitted(lt.gemm, **arguments, tuning=lt.Tuning(workspace_bytes=limit))
        picked = jitted(lt.gemm, **arguments, tuning=lt.Tuning(algorithm=index))
        np.testing.assert_array_equal(loaded, picked)
        results.add(np.asarray(loaded).tobytes())
    assert len(results) > 1


@pytest.mark.gpu
def test_a_save_waits_for_products_that_are_still_running(saved):
    jitted(lt.gemm, **operands(104, 120, 4104, BF16))
    assert entry_for(saved, 104, 120, 4104)["algorithm"]


@pytest.mark.gpu
def test_a_choice_in_use_is_not_replaced(load, saved):
    arguments = operands(136, 144, 4096, BF16)
    check(lt.gemm, **arguments)
    entry = entry_for(saved, 136, 144, 4096)
    load(entry)
    algorithms = (candidate.configuration for candidate in candidates_of(**arguments))
    other = next(algorithm for algorithm in algorithms if algorithm != entry["algorithm"])
    load(entry | {"gpu": "Another GPU", "algorithm": other})
    load(entry | {"cublas": "12.9.1", "algorithm": other})
    with pytest.warns(UserWarning, match="136 x 144 x 4096: another algorithm is already in use"):
        load(entry | {"algorithm": other})
    assert choices_for(136, 144, 4096) == [(entry["algorithm"], "timed")]


@pytest.mark.gpu
@pytest.mark.parametrize("fault", [{"splits": 7, "reduction": 2}, {"id": 9999}], ids=str)
def test_an_unsafe_or_unknown_algorithm_is_not_used(load, saved, fault):
    m = 128 + 8 * len(fault)
    arguments = operands(m, 256, 8200, BF16, (True, False))
    check(lt.gemm, **arguments)
    entry = entry_for(saved, m, 256, 8200)
    problem = entry["problem"] | {"workspace_limit": 2**26}
    with pytest.warns(UserWarning, match="cuBLASLt's check and our guards"):
        load(entry | {"problem": problem, "algorithm": entry["algorithm"] | fault})
    check(lt.gemm, **arguments, tuning=lt.Tuning(workspace_bytes=2**26))
    assert [origin for _, origin in choices_for(m, 256, 8200)] == ["timed"] * 2


@pytest.mark.gpu
def test_a_problem_that_makes_no_sense_is_a_warning(load, saved):
    check(lt.gemm, **operands(152, 160, 168, BF16))
    entry = entry_for(saved, 152, 160, 168)
    changes = {"k": 4096}, {"compute": "32I"}, {"x_scale_mode": "vector"}
    with pytest.warns(UserWarning, match="3 of the 3 entries"):
        load(*(entry | {"problem": entry["problem"] | change} for change in changes))

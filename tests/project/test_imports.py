"""Imports and includes point one way, and what is public has a public name."""

import ast
import graphlib
import importlib.metadata
import pickle
import re
from pathlib import Path

import pytest

import jax_ltgemm as lt

ROOT = Path(__file__).parents[2]

# From the bottom up. A folder may use those before it. "" holds the public modules.
PYTHON_FOLDERS = [
    *("_core", "_sharding", "_backends", "_gemm", "_quantize", "_fp8", "_ragged", "_head"),
    *("_api", "_convert", "_tuning", "_inspect", "_checkpoints", "_flax", ""),
]
# The other folders that each folder of `cuda/` may include.
CUDA_FOLDERS = {
    "runtime": set(),
    "kernels": set(),
    "jit": {"runtime"},
    "ops": {"runtime", "kernels", "jit"},
    "cublaslt": {"runtime"},
}


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def file_of(name):
    """The module that a dotted name refers to, or that defines it."""
    path = ROOT.joinpath(*name.split("."))
    candidates = path.with_suffix(".py"), path / "__init__.py"
    return next(filter(Path.exists, candidates), None) or file_of(name.rpartition(".")[0])


def folder_of(path, package):
    return "".join(path.relative_to(ROOT / package).parts[:-1][:1])


@pytest.fixture(scope="module")
def imports():
    return {
        path: {file_of(name) for name in imported_names(path) if name.startswith("jax_ltgemm")}
        for path in (ROOT / "jax_ltgemm").rglob("*.py")
    }


@pytest.fixture(scope="module")
def includes():
    def included(path):
        names = re.findall(r'^#include "(.*)"', path.read_text(), re.MULTILINE)
        return set(filter(Path.exists, (ROOT / "cuda" / name for name in names)))

    return {path: included(path) for path in (ROOT / "cuda").rglob("*.*")}


def test_a_python_folder_imports_only_from_below(imports):
    def height(path):
        return PYTHON_FOLDERS.index(folder_of(path, "jax_ltgemm"))

    assert sum(map(len, imports.values())) > 100
    assert not [(x, y) for x, used in imports.items() for y in used if height(y) > height(x)]


def test_a_cuda_folder_includes_only_from_below(includes):
    assert sum(map(len, includes.values())) > 30
    for path, used in includes.items():
        if folder := folder_of(path, "cuda"):
            assert {folder_of(x, "cuda") for x in used} <= {folder, *CUDA_FOLDERS[folder]}, path


def test_no_files_form_a_cycle(imports, includes):
    assert len(list(graphlib.TopologicalSorter(imports | includes).static_order())) > 100


def test_nothing_imports_the_private_part_of_jax(imports):
    assert not [x for path in imports for x in imported_names(path) if x.startswith("jax._src")]


@pytest.mark.parametrize("value", [lt.Tuning(), lt.Recipe.named("fp8_row"), lt.Quantized(1, 2)])
def test_a_pickle_names_no_private_module(value):
    stored = pickle.dumps(value)
    assert b"jax_ltgemm" in stored and b"jax_ltgemm._" not in stored
    assert pickle.loads(stored) == value


def test_the_version_is_that_of_the_installed_package():
    assert lt.__version__ == importlib.metadata.version("jax_ltgemm")

"""After a plain `pip install .`, a reader of the README is still in the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import jax_ltgemm as lt


def test_a_checkout_that_hides_the_installed_package_finds_its_extension(tmp_path):
    extension = Path(pytest.importorskip("jax_ltgemm._extension").__file__)
    checkout, installed = tmp_path / "checkout", tmp_path / "installed"
    for folder in (checkout, installed):
        sources = Path(lt.__file__).parent
        shutil.copytree(sources, folder / "jax_ltgemm", ignore=shutil.ignore_patterns("*.so"))
    copy = shutil.copy(extension, installed / "jax_ltgemm")

    # Without `site`, an editable installation cannot redirect the import.
    script = "import jax_ltgemm._extension as e, jax_ltgemm as lt; print(lt.__file__, e.__file__)"
    path = os.pathsep.join([str(installed), *sys.path])
    environment = {**os.environ, "PYTHONPATH": path, "JAX_PLATFORMS": "cpu"}
    printed = subprocess.check_output(
        [sys.executable, "-S", "-c", script], cwd=checkout, env=environment, text=True
    )
    assert printed == f"{checkout / 'jax_ltgemm/__init__.py'} {copy}\n"

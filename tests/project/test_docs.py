"""Runs the manual's examples, each page's in order. A text block after one is what it prints."""

import re
from pathlib import Path
from unittest import mock

import jax
import pytest

from jax_ltgemm._tuning import files as tuning_files

ROOT = Path(__file__).parents[2]
PAGES = [
    p for p in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]) if "```python" in p.read_text()
]
EXAMPLE = re.compile(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)


@pytest.mark.parametrize("backend", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, backend, tmp_path, monkeypatch, capsys):
    if backend != jax.default_backend():
        pytest.skip("the examples run on the default backend")
    monkeypatch.chdir(tmp_path)
    examples, names = EXAMPLE.findall(page.read_text()), {"__name__": __name__}
    assert examples
    for code, printed in examples:
        if backend == "gpu" or not code.startswith("# Needs a GPU."):
            with mock.patch.dict(tuning_files._loaded):
                exec(compile(code, str(page), "exec"), names)
            # The first line names the GPU.
            lines = capsys.readouterr().out.splitlines()[1:]
            assert not printed or lines == printed.splitlines()[1:]

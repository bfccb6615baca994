"""The benchmarks import, and their command line works. Running them takes a GPU."""

import pytest

from benchmarks.__main__ import PARTS, main


def test_the_help_lists_every_part(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["benchmarks", "--help"])
    with pytest.raises(SystemExit, match="0"):
        main()
    assert ",".join(PARTS) in capsys.readouterr().out


def test_a_name_that_matches_nothing_is_refused(monkeypatch, capsys):
    monkeypatch.setattr(
        "sys.argv", ["benchmarks", "--only", "races", "steps", "--match=unheard of"]
    )
    with pytest.raises(SystemExit, match="2"):
        main()
    assert "no race or step to be run has 'unheard of'" in capsys.readouterr().err

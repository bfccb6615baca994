"""The choice of cases that run on the CPU, where a mistake would drop tests in silence."""

import itertools

import pytest

from tests.support import grids


@pytest.mark.parametrize(("strength", "most"), [(0, 1), (1, 5), (2, 30)])
def test_a_few_cases_cover_every_combination(strength, most):
    axes = "abcde", "fghi", "jkl", "mn"
    kept = grids.cover({case: case for case in itertools.product(*axes)}, strength, seed="a test")
    assert len(kept) <= most
    for some_axes in itertools.combinations(axes, strength):
        for values in itertools.product(*some_axes):
            assert any(set(values) <= set(case) for case in kept)


@pytest.mark.parametrize("shape", [[2, 3]])
@pytest.mark.parametrize("m, n", [(4, 5)])
def test_a_row_of_several_names_is_one_choice(request, way, shape, m, n):
    choices = grids.choices_of(request.node, besides=["way"])
    assert choices == [(("m", "n"), id(m), id(n)), (("shape",), id(shape))]

"""Each public name says how it is called, with an example that runs."""

import doctest
import inspect
import logging

import pytest

import fedlens
from fedlens.progress import quiet

SLOW = {"export_model": pytest.mark.export, "write_report": pytest.mark.slow}


@pytest.mark.parametrize("name", fedlens.__all__)
def test_it_gives_its_arguments_and_its_result(name):
    public = getattr(fedlens, name)
    text = inspect.getdoc(public)
    assert "\nArgs:\n" in text
    if inspect.isfunction(public):
        assert "\nReturns:\n" in text
        assert [a for a in inspect.signature(public).parameters if f"    {a}: " not in text] == []


@pytest.mark.parametrize("name", [pytest.param(n, marks=SLOW.get(n, ())) for n in fedlens.__all__])
def test_its_example_runs(name):
    text = inspect.getdoc(getattr(fedlens, name))
    example = doctest.DocTestParser().get_doctest(text, {}, name, None, 0)
    assert any(line.want for line in example.examples)
    with quiet(logging.ERROR):
        assert doctest.DocTestRunner().run(example).failed == 0

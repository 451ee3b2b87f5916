"""Each public name says how it is called, with an example that runs."""

import doctest
import inspect
import logging
import re

import pytest

import fedlens
from fedlens.progress import quiet


@pytest.mark.parametrize("name", [n for n in fedlens.__all__ if n.islower()])
def test_it_describes_just_the_arguments_that_it_has(name):
    function = getattr(fedlens, name)
    section = re.search(r"(?s)\nArgs:\n(.*?)\n\nReturns:\n", inspect.getdoc(function))[1]
    assert re.findall(r"(?m)^    (\w+): ", section) == list(inspect.signature(function).parameters)


@pytest.mark.slow
@pytest.mark.parametrize("name", fedlens.__all__)
def test_its_example_runs(name):
    text = inspect.getdoc(getattr(fedlens, name))
    example = doctest.DocTestParser().get_doctest(text, {}, name, None, 0)
    assert any(line.want for line in example.examples)
    with quiet(logging.ERROR):
        assert doctest.DocTestRunner().run(example).failed == 0

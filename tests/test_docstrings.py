"""Each public name has an example that runs as it is written, and an entry in the API reference."""

import doctest
import gc
import importlib
import importlib.util
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

from graphcap._context import streams
from graphcap.testing import reset

PAGE = Path(__file__).parent.parent / "docs" / "reference" / "api.md"
DOCUMENTED = re.findall(r"^::: (\S+)$", PAGE.read_text(encoding="utf-8"), re.MULTILINE)
MODULES = "graphcap graphcap.dynamic graphcap.errors graphcap.scratch graphcap.testing graphcap.torch graphcap_pytest"


def names_in(module):
    """List ``__all__``, or else what the module itself defines, apart from private names and pytest's hooks."""
    if hasattr(module, "__all__"):
        return module.__all__
    own = [name for name, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
    return [name for name in own if not name.startswith(("_", "pytest_"))]


def public_names():
    """List each public object once, under the first module that exports it."""
    found = {}
    for path in MODULES.split():
        if path != "graphcap.torch" or importlib.util.find_spec("torch"):
            module = importlib.import_module(path)
            for name in names_in(module):
                found.setdefault(id(getattr(module, name)), f"{path}.{name}")
    return list(found.values())


PUBLIC = public_names()
NAMES = sorted({*PUBLIC, *DOCUMENTED})  # the page also has the types that public functions return


def resolved(name):
    if name.startswith("graphcap.torch."):
        pytest.importorskip("torch")
    return pkgutil.resolve_name(name)


def docstrings_of(value):
    """Return the object's own docstring, and those of the public members that it defines."""
    members = vars(value) if inspect.isclass(value) else {}
    public = [getattr(value, name) for name in members if not name.startswith("_")]
    described = [value, *(member for member in public if callable(member) or isinstance(member, property))]
    return [inspect.cleandoc(each.__doc__ or "") for each in described]


@pytest.fixture
def nothing_left_behind(monkeypatch):
    monkeypatch.setattr(streams, "_policies", dict(streams._policies))
    monkeypatch.setattr("graphcap.scratch._default_store", None)
    monkeypatch.setattr("graphcap.dynamic._shared_attributes", {})
    reset()
    yield
    gc.collect()  # a stage's counts are archived when it dies, so it must die before the reset
    reset()


def test_every_public_module_is_covered():
    package = importlib.import_module("graphcap")
    modules = {f"graphcap.{each.name}" for each in pkgutil.iter_modules(package.__path__) if each.name[0] != "_"}
    assert modules <= set(MODULES.split())
    assert {"graphcap.captured", "graphcap.CaptureError", "graphcap_pytest.graphcap_device"} <= set(PUBLIC)


def test_every_public_name_is_on_the_page_once():
    assert [name for name in NAMES if DOCUMENTED.count(name) != 1] == []


@pytest.mark.parametrize("name", NAMES)
def test_it_has_an_example_that_shows_a_result(name):
    _, _, section = docstrings_of(resolved(name))[0].partition("\nExamples:\n")
    assert any(example.want for example in doctest.DocTestParser().get_examples(section))


@pytest.mark.parametrize("name", NAMES)
def test_its_examples_run(name, device, nothing_left_behind):
    for text in docstrings_of(resolved(name)):
        if re.search(r">>> (import|from) .*\btorch\b", text):
            pytest.importorskip("torch")
        # The example gets no names but its own. Warp puts its kernels in a module that is called after ``__name__``.
        names = {"__name__": f"example_{name.rpartition('.')[2]}"}
        test, report = doctest.DocTestParser().get_doctest(text, names, name, None, 0), []
        outcome = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(test, out=report.append)
        if outcome.failed:
            pytest.fail("".join(report), pytrace=False)

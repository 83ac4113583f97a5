"""Everything undocumented that graphcap takes from Warp, found in its source, so that a new Warp fails here."""

import ast
import importlib
import inspect
import pkgutil
import re
import types
from pathlib import Path

import pytest
import warp as wp

import graphcap
from graphcap._rules import of_warp
from graphcap._warp import internals, natives, support, versions
from graphcap._warp.runtime import core, runtime

PACKAGE = Path(graphcap.__file__).parent
FOLDERS = ("_warp", "_cuda", "_lower")
SOURCES = {
    path: ast.parse(path.read_text(encoding="utf-8")) for folder in FOLDERS for path in (PACKAGE / folder).rglob("*.py")
}


def warp_paths(tree):
    """The dotted path of each thing that a module imports from Warp, or takes from one of Warp's modules."""
    imported = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
    imported = {name: path for name, path in imported.items() if path.partition(".")[0] == "warp"}
    yield from imported.values()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in imported:
            yield f"{imported[node.value.id]}.{node.attr}"


def nodes(kind):
    return [node for tree in SOURCES.values() for node in ast.walk(tree) if isinstance(node, kind)]


def missing(names, exists):
    assert names
    return sorted(name for name in names if not exists(name))


def resolves(path):
    try:
        pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return False
    return True


def alternatives(pattern):
    """The branches of a regular expression's top level."""
    depth, branches = 0, [""]
    for token in re.findall(r"\\.|.", pattern):
        depth += (token == "(") - (token == ")")
        if token == "|" and not depth:
            branches.append("")
        else:
            branches[-1] += token
    return branches


def matches(pattern, names):
    return any(re.fullmatch(pattern, name) for name in names)


def is_elsewhere(pattern):
    """Whether a pattern is for other versions of Warp than this one."""
    return {
        r"_ConfigModule\.__getattribute__": versions.VERSION >= (1, 18),
        r"BsrMatrix\._setup_nnz_sync_transfer": versions.VERSION < (1, 20),
        "take_cpu_block_error": versions.VERSION < (1, 18),
        r"\w+_temp_storage_size": versions.VERSION < (1, 20),
    }.get(pattern, False)


def qualified_names(module):
    """Those of all functions in a module's source, nested ones included, and of its classes."""
    pending = [compile(inspect.getsource(importlib.import_module(module)), module, "exec")]
    while pending:
        code = pending.pop()
        yield code.co_qualname
        pending += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]


@pytest.fixture(scope="module")
def warp_source():
    paths = Path(wp.__file__).parent.glob("_src/**/*.py")
    return "\n".join(path.read_text(encoding="utf-8") for path in paths)


def test_every_name_taken_from_a_warp_module_exists():
    paths = {path for tree in SOURCES.values() for path in warp_paths(tree)}
    assert {"warp.Launch", "warp.capture_launch"} <= paths
    assert missing(paths - {"warp.tid"}, resolves) == []


def native_symbols():
    names = {node.attr for node in nodes(ast.Attribute)} | {str(node.value) for node in nodes(ast.Constant)}
    return {name for name in names if re.fullmatch(r"wp_\w+", name)} - {"wp_graphcap_fused"}  # a folder of the cache


def test_every_native_symbol_exists():
    symbols = native_symbols()
    assert {"wp_cuda_launch_kernel", "wp_alloc_host"} <= symbols
    assert missing(symbols, lambda symbol: hasattr(core(), symbol)) == []


def test_every_attribute_of_the_runtime_exists():
    owners = ("runtime()",)
    names = {node.attr for node in nodes(ast.Attribute) if ast.unparse(node.value) in owners}
    for node in ast.walk(SOURCES[PACKAGE / "_warp/runtime.py"]):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "state":
            names.add(node.attr)
    assert missing(names, lambda name: hasattr(runtime(), name)) == []


def test_every_private_attribute_of_a_warp_object_is_still_in_warp(warp_source):
    """The owner's type is not known from the source, so a name must be graphcap's own, or occur in Warp."""
    ours = "\n".join(map(ast.unparse, SOURCES.values()))
    own = set(re.findall(r"(?:self\.|def )(\w+)", ours))
    used = {node.attr for tree in SOURCES.values() for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    private = (
        {name for name in used if re.fullmatch(r"_[a-z]\w*", name)}
        - own
        - {"_getframe", "_obj", "_replace", "_b_base_", "_objects", "_as_parameter_"}
    )
    assert missing(private, lambda name: re.search(rf"\b{name}\b", warp_source)) == []


COVERED = [rule.covers for rule in of_warp.ROWS if rule.covers.forms == ("python",)]


@pytest.mark.parametrize("module", sorted({covered.owners[0] for covered in COVERED}))
def test_every_pattern_of_a_rule_matches_a_function(module):
    names = set(qualified_names(module))
    patterns = [pattern for covered in COVERED if covered.owners == (module,) for pattern in covered.names.split()]
    assert missing(patterns, lambda pattern: is_elsewhere(pattern) or matches(pattern, names)) == []


def test_every_pattern_of_native_roles_matches_a_symbol(warp_source):
    symbols = set(re.findall(r"\bwp_(\w+)", warp_source))
    patterns = [branch for pattern in natives._ROLES.values() for branch in alternatives(pattern)]
    assert missing(patterns, lambda pattern: is_elsewhere(pattern) or matches(pattern, symbols)) == []


def test_only_one_module_imports_warp_internals():
    others = [path for path in PACKAGE.rglob("*.py") if path.name != "internals.py"]
    paths = {found for path in others for found in warp_paths(ast.parse(path.read_text(encoding="utf-8")))}
    assert missing(paths, lambda path: not re.search(r"\._[a-z]", path)) == []


def test_this_version_is_supported():
    assert support.mismatch() is None


def test_every_native_symbol_is_checked():
    checked = " ".join(support.NATIVES.values()).split()
    assert missing(native_symbols(), checked.__contains__) == []


def test_using_a_missing_internal_names_the_warp_version(monkeypatch):
    monkeypatch.setattr(internals, "differences", [])
    for placeholder in (internals.internal("types.gone"), internals.internal("types.gone", "a b")):
        with pytest.raises(
            graphcap.GraphcapError, match=rf"Warp {re.escape(wp.__version__)}: it has no warp\._src\.types\.gone"
        ):
            placeholder()

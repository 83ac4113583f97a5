"""``_torch/support.py`` lists each private name of torch's that the package uses, and no other."""

import ast
import re
from pathlib import Path

import graphcap
from graphcap._ir.requirements import Internal
from graphcap._torch import support

FILES = sorted(Path(graphcap.__file__).parent.rglob("*.py"))
TREES = {path: ast.parse(path.read_text()) for path in FILES if path != Path(support.__file__)}
LISTS = [value for name, value in vars(support).items() if name.endswith("INTERNALS")]
LISTED = {
    name
    for internal in (Internal(*entry) for entries in LISTS for entry in entries)
    for name in (*internal.path.split("."), *internal.attributes.split())
}
OF_PYTHON = {"_replace", "_asdict", "_fields", "_make", "_getframe", "_current_frames"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def own_names():
    """The private attributes that graphcap's own classes and modules have."""
    for node in (node for tree in TREES.values() for node in ast.walk(tree)):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


def used_names(path, tree):
    is_about_torch = {"_torch", "torch"} & set(path.relative_to(FILES[0].parent).parts)
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "torch":
            is_hidden = any(map(is_private, node.module.split(".")))
            yield from (alias.name for alias in node.names if is_hidden or is_private(alias.name))
        elif isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value)
            is_hidden = re.fullmatch(r"(torch(\.\w+)*\._[a-zA-Z]\w*|_C)(\.\w+)*", owner)
            if is_hidden or (is_private(node.attr) and (is_about_torch or owner.startswith("torch"))):
                yield from () if re.fullmatch(r"self|super\(\)|graphcap", owner) else [node.attr]


def test_every_internal_is_listed():
    used = {(name, path.name) for path, tree in TREES.items() for name in used_names(path, tree)}
    known = LISTED | OF_PYTHON | set(own_names())
    assert not sorted((name, file) for name, file in used if name not in known and not name.endswith("__"))


def test_every_listed_internal_is_used():
    words = {word for tree in TREES.values() for word in re.findall(r"\w+", ast.unparse(tree))}
    last = (name for entries in LISTS for at in entries for name in at.attributes.split() or at.path.split(".")[-1:])
    assert not sorted(set(last) - words)

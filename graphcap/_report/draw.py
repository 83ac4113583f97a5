"""Draws outlines with Graphviz."""

import importlib
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from graphcap._report.branches import PathSummary
from graphcap._report.outline import Box, Outline

if TYPE_CHECKING:
    from graphviz import Digraph

_FONT = {"fontname": "Helvetica", "fontsize": "11"}
_CRITICAL = {"color": "#c2410c", "penwidth": "2"}
_LEGEND = "Orange: the critical path.  Grey: fills and copies.  Double border: a barrier.  Blue box: a conditional."


class _Ends(NamedTuple):
    """Graphviz joins only nodes, so an edge from a box starts at a node within it, and is clipped at the border."""

    first: str
    last: str
    box: str | None = None


def _graphviz() -> Any:
    return importlib.import_module("graphviz")  # only a picture needs it


def _picture(*caption: str) -> Any:
    picture = _graphviz().Digraph(
        "graphcap",
        graph_attr={**_FONT, "compound": "true", "labelloc": "t", "nodesep": "0.18", "ranksep": "0.28", "pad": "0.2"},
        node_attr={**_FONT, "shape": "box", "color": "#64748b", "height": "0.3", "margin": "0.09,0.04"},
        edge_attr={"color": "#94a3b8", "arrowsize": "0.6"},
    )
    picture.attr(label=_text(*caption, " "))
    return picture


def draw(title: str, outlines: Sequence[Outline]) -> Any:
    """Return a ``graphviz.Digraph`` of one call's graphs and of what runs between them, in order."""
    notes = [f"Layout: {outlines[0].layout}."] if len(outlines) == 1 else []
    picture = _picture(title, *notes, _LEGEND if outlines else "")
    if len(outlines) == 1:
        _add_nodes(picture, outlines[0].nodes, "n")
    else:
        _add_parts(picture, outlines, "")
    return picture


def draw_tree(title: str, branches: Sequence[PathSummary]) -> Any:
    """Draw a plan with host work: a box for each path, which starts with the path's host calls."""
    picture = _picture(title, _LEGEND, "Dashed arrow: a join.")
    for branch in branches:
        name = f"path{branch.number}"
        with picture.subgraph(name=f"cluster_{name}") as box:
            box.attr(label="", color="#cbd5e1")
            head = [f"Path {branch.number}", branch.taken if branch.parent is None else "", *branch.work, branch.end]
            box.node(name, _text(*head), shape="note")
            for part in _add_parts(box, branch.outlines, f"{name}_")[:1]:
                box.edge(name, part.first, lhead=part.box, minlen="2")
        if branch.parent is not None:
            picture.edge(f"path{branch.parent}", name, _text(*branch.taken.rsplit(", ", 1)), color="#2563eb", **_FONT)
        if branch.joins is not None:
            picture.edge(name, f"path{branch.joins}", style="dashed", color="#2563eb", constraint="false")
    return picture


def _add_parts(picture: "Digraph", outlines: Sequence[Outline], prefix: str) -> list[_Ends]:
    parts = []
    for number, outline in enumerate(outlines):
        box = f"cluster_part{prefix}{number}"
        with picture.subgraph(name=box) as part:
            label = f"graph: {outline.layout}" if outline.in_graph else "between graphs"
            part.attr(label=_text(label), style="rounded" if outline.in_graph else "dashed", color="#64748b")
            ends = _add_nodes(part, outline.nodes, f"{prefix}p{number}")
        parts.append(_Ends(ends[0].first, ends[_exit_of(outline.nodes)].last, box))
    for before, after in itertools.pairwise(parts):
        picture.edge(before.last, after.first, ltail=before.box, lhead=after.box, minlen="2", **_CRITICAL)
    return parts


def _text(*lines: str) -> Any:
    """Return a label in which nothing is taken for HTML, an entity or an escape sequence."""
    shown = ("".join(char if char.isprintable() else " " for char in line) for line in lines if line)
    return _graphviz().nohtml(r"\n".join(_graphviz().escape(line.replace("&", "&amp;")) for line in shown))


def _add_nodes(picture: "Digraph", nodes: Sequence[Box], prefix: str) -> list[_Ends]:
    ends: list[_Ends] = []
    last_critical = None
    for index, node in enumerate(nodes):
        ends.append((_add_conditional if node.bodies else _add_node)(picture, node, f"{prefix}_{index}"))
        for earlier in node.after:
            style: dict[str, str] = {**_CRITICAL, "weight": "8"} if node.critical and earlier == last_critical else {}
            picture.edge(ends[earlier].last, ends[index].first, ltail=ends[earlier].box, lhead=ends[index].box, **style)
        if node.critical:
            last_critical = index
    return ends


def _add_node(picture: "Digraph", node: Box, name: str) -> _Ends:
    style = {"style": "rounded,filled", "fillcolor": "white"}
    if node.is_move:
        style |= {"fillcolor": "#f1f5f9", "color": "#cbd5e1", "fontsize": "9"}
    if node.critical:
        style |= {**_CRITICAL, "fillcolor": "#ffedd5"}
    if node.barrier is not None:
        style["peripheries"] = "2"
    picture.node(name, _text(node.name, node.where), **style)
    return _Ends(name, name)


def _add_conditional(picture: "Digraph", node: Box, name: str) -> _Ends:
    last = name
    with picture.subgraph(name=f"cluster_{name}") as box:
        box.attr(label="", style="filled", color="#2563eb", fillcolor="#eff6ff")
        _add_node(box, node, name)
        for number, body in enumerate(node.bodies):
            ends = _add_nodes(box, body, f"{name}_{number}")
            for inner, end in zip(body, ends, strict=True):
                if not inner.after:
                    style = _CRITICAL if inner.critical else {}
                    box.edge(name, end.first, "else" if number else None, lhead=end.box, **_FONT, **style)
            if body and last == name:
                last = ends[_exit_of(body)].last
    return _Ends(name, last, f"cluster_{name}")


def _exit_of(nodes: Sequence[Box]) -> int:
    return max(range(len(nodes)), key=lambda index: (nodes[index].critical, index))

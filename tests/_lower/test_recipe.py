from graphcap._guards.refs import GlobalScope
from graphcap._lower.recipe import Recipe


def test_lines_give_the_same_before_and_after_they_are_compiled(monkeypatch):
    scope, compiled = GlobalScope(), []
    function, table = GlobalScope.function, scope.constant({"a": 1})
    monkeypatch.setattr(GlobalScope, "function", lambda *args: (compiled.append(args[1]), function(*args))[1])
    lines = ["r0 = []", *(f"r{n} = [v7 + {10 * n}, {table}.copy()]" for n in range(1, 4)), "r0 += [r1, r2, r3]"]
    recipe = Recipe(scope, lines, ["v7"], "r0")
    assert compiled == ["line"] * 3
    for number in range(40):
        assert recipe([number, "unused"]) == [[number + 10 * n, {"a": 1}] for n in range(1, 4)]
    assert compiled[3:] == ["recipe"]
    assert sorted(recipe.everything([5])) == ["r0", "r1", "r2", "r3"]

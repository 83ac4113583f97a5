import pytest

from graphcap._ir.causes import Cause, Code, Line, Severity, worst
from graphcap._messages import words_for

PRINTS = Cause(Code.CALLS, ("print",), Line("/home/sim.py", 4))


@pytest.mark.parametrize("code", Code)
def test_every_code_has_words(code):
    assert "(sim.py:4" in words_for(Cause(code, (1, 2, 3), Line("/home/sim.py", 4)))


def test_a_graver_cause_is_told_after_the_first():
    polls = Cause(Code.POLLS, ("solve",), None, Severity.EAGER, in_body=True)
    assert words_for(worst(PRINTS, polls)) == (
        "it calls print() (sim.py:4), and it polls the flag of loop 'solve' on the host in a conditional body"
    )


def test_the_first_lasting_cause_stays():
    assert worst(PRINTS, Cause(Code.UPLOADS)) is PRINTS
    assert worst(Cause(Code.DEFINES, severity=Severity.PASSING), PRINTS) is PRINTS


def test_braces_in_a_label_stay_text():
    assert words_for(Cause(Code.CHANGES, ("table['{0}']",))) == "it changes table['{0}']"

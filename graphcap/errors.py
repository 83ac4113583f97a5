"""Exceptions and warnings. Each has an entry in docs/errors.md."""


class GraphcapError(RuntimeError):
    """Base of every error that graphcap raises."""


class CaptureError(GraphcapError):
    """Work could not be recorded into a graph."""


class NotCapturableError(CaptureError):
    """A stage needs the host, and its settings or its surroundings forbid that."""


class LoweringError(GraphcapError):
    """A bounded loop cannot be run in the way that was asked for."""


class SharedStageError(GraphcapError):
    """Several objects share a stage that is bound to one of them, so a call cannot tell which is meant.

    This happens to ``obj.step = captured(obj.step)`` after a shallow copy. Decorate the class instead.
    """


class VerificationError(GraphcapError, AssertionError):
    """Under ``verify()``, a graph or a declaration disagreed with eager execution."""


class GraphcapWarning(UserWarning):
    """Base of every warning that graphcap gives."""


class FallbackWarning(GraphcapWarning):
    """A stage runs eagerly, or a loop runs all its iterations."""


class RecaptureWarning(GraphcapWarning):
    """A stage was captured again because something it reads was replaced."""


class RebindAfterCaptureWarning(GraphcapWarning):
    """An array was replaced after a stage had been recorded into a graph that the caller owns."""

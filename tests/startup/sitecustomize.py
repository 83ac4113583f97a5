"""Runs at the start of each Python that a test starts. See the fixture ``no_clock``."""

import wrapt

wrapt.register_post_import_hook(lambda module: vars(module).update(is_timed=lambda _: False), "graphcap._plan.capture")

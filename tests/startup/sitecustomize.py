"""Runs at the start of each Python that a test starts. See the fixture ``no_trials``."""

import wrapt

wrapt.register_post_import_hook(lambda pace: vars(pace).update(SECONDS_BEFORE_A_TRIAL=1e9), "graphcap._stage.pace")

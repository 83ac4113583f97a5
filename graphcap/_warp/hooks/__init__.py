"""The hooks that turn calls into Warp into ops, and the one patcher that installs them."""

from graphcap._warp.hooks import functions, launches  # noqa: F401 (each registers its hooks with the patcher)

"""Values that change from call to call, and the statements that a replay runs to get them."""

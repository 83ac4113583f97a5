"""Numbers that change from call to call, tracked through a trace."""

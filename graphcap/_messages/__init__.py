"""The words for causes and misses. They lie below ``_report``, as a call may have to warn or raise with them."""

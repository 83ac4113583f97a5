"""The table of rules, which says what each known callable does and how a replay treats it."""

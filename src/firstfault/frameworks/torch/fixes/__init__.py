"""Try fixes on a replay, word them as lines to paste, and apply them in flight."""

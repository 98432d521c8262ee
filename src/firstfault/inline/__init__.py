"""Watching without a launcher: `firstfault.watch()`, notebooks and pytest."""

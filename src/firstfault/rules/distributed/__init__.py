"""Faults that only show when ranks are compared."""

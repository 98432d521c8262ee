"""Adapters: the only code that touches a framework."""

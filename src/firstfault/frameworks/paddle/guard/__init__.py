"""Measure each update for the core, and carry out what it decides."""

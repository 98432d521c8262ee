"""Observations in, findings out. Pure functions, written once for every framework."""

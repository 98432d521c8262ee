"""Checks for faults that raise no error."""

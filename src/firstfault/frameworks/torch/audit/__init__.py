"""Faults that raise no error: compare what the program asked for with what took effect."""

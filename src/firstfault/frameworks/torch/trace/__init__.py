"""A step as data, which can be read, and run again without the program's Python."""

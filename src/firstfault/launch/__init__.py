"""Start the program in its real interpreter, gather what its processes say, and see it end."""

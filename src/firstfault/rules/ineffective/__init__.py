"""Things that the program asked for and did not get."""

"""Compare two programs that share no names or structure, by the values that they compute."""

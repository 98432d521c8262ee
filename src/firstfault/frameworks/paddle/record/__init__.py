"""Put the program's calls on the tape, and tell the other parts of them."""

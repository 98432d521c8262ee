"""Files that a watched process writes for the user."""

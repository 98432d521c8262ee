"""Store the operations that lead to a fault as data, and run them again elsewhere."""

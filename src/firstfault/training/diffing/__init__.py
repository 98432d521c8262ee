"""Inside a program that `firstfault diff` runs: what needs no tensor."""

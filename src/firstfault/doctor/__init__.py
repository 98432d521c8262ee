"""Examine native libraries, the CPU and GPUs. Nothing here runs in the watched process."""

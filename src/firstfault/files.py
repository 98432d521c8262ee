"""The files that people hand us."""

REPORT = "report.json"

"""Findings, reports and the rule catalogue."""

from firstfault.findings.finding import Finding, Fix, Location, Related, Severity

__all__ = ["Finding", "Fix", "Location", "Related", "Severity"]

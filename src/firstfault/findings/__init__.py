"""Findings, reports and the rule catalogue."""

from firstfault.findings.finding import Attempt, Edit, Finding, Fix, Location, Related, Severity

__all__ = ["Attempt", "Edit", "Finding", "Fix", "Location", "Related", "Severity"]

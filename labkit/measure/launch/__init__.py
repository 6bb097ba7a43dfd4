"""Refuses, starts, records, bounds and stops a process tree."""

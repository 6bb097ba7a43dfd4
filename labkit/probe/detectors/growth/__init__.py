"""Memory that keeps growing: `readings` notices it, and `scan` finds what holds it."""

from .readings import install

__all__ = ["install"]

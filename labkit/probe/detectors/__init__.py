"""Collects the evidence for one kind of finding each, by subscribing to `core.callbacks`.

Nothing imports a detector. The probe starts each one by its name.
"""

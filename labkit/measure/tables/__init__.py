"""Turns the raw record of a run into rows. `rows.py` says what each table holds."""

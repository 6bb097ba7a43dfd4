"""Follows each DataLoader, in the rank that iterates it and in the workers that read for it."""

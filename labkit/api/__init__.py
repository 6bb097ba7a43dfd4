"""The functions that a user calls, a file each."""

"""A run and its typed metadata, the run folder, and the joining of nodes."""

"""`labkit tune` inside a job: protect its files, time its steps, hold it, and read trial loaders."""

"""What the rest of the probe builds on: hooks into the script, the event log, and ways to read stacks."""

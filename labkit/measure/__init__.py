"""From a command to tables: launch it, read its host, keep the records, and turn them into rows."""

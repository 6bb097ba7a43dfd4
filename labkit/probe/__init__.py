"""Runs inside each measured process, and appends what it sees to the run's event log.

It never imports torch: it waits until the script does. It must stay valid on the Python of a watched
script (3.9 or newer), and needs only the standard library, except for psutil on macOS.
"""

from labkit import RunWarning, last_results, run, run_together, sweep

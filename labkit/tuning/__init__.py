"""All of `labkit.tune` outside the job. Its part inside the job is `labkit.probe.tuning`."""

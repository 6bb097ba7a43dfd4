from labkit.records.run import Run

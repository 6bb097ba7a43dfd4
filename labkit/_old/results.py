from labkit.analysis.results import Results, _Entry, load

from labkit.analysis.tables.trace import Trace

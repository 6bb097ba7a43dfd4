from labkit.analysis.tables.columns import COLUMNS, MEASURES, MEMORY, PHASES

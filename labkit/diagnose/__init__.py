"""`watch`, the findings that are drawn from a run's tables, and the report on them."""

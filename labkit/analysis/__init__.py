"""Records to tables, tables to findings, and the `Results` that holds them."""

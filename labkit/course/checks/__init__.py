"""The exercises' checks. Each runs an answer for real, and judges ratios and counts, not seconds."""

"""What a learner calls: `run`, `sweep`, `forecast` and `doctor`, and the `Results` that they give."""

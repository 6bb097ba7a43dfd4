"""What the lessons need beyond the public functions: checks, predictions and recorded results."""

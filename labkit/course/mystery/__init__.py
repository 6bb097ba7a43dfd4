"""A faulty job for each learner: which faults a name gets, what a run of it shows, and its score."""

"""What `labkit tune` measures in each trial, which trial comes next, and what it concludes."""

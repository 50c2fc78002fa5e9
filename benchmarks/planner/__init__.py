"""The peak planner beside that of an earlier commit. docs/peak-benchmarks.md has the method."""

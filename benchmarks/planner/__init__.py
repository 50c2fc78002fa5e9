"""The peak planner on full-size graphs. docs/peak-benchmarks.md has the method."""

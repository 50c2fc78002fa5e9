"""The load test, which `make load-test` runs."""

"""Runs any number of jobs: divides them among the hosts, batches them, and writes their outputs."""

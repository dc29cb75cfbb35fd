"""Compares ways of training on the CPU, for the scripts in benchmarks/ and for the demo."""

"""Compares ways of training on the CPU, for examples/finetune.py and the scripts in benchmarks/.

It lives in the package so that both can import it. It is not part of the public interface, nothing
else in the package imports it, and it needs the `examples` extra.
"""

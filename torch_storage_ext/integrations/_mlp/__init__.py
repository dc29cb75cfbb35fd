"""Runs each feed-forward block of a model a few tokens at a time, each chunk as a region.

No model's code is replaced: a block's own `forward` is called for each chunk. Each file uses only
those above it.

    call.py     the arguments of one call, and their parts for some tokens
    trial.py    whether a block works token by token
    chunks.py   how many chunks there are, and how they run
    block.py    which modules are feed-forward blocks, and the `with` block that chunks them
"""

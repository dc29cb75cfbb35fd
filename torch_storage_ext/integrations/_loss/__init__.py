"""Runs a language model's output head and its loss a few tokens at a time.

No model's code is replaced. The head returns logits that have not been computed, and the model goes
on to scale, cap, reshape and score them as it always does. Each file uses only those above it.

    sizing.py    how many tokens go into a chunk
    weight.py    the head's weight, which is the one thing that is read late and not copied
    recipe.py    how to compute the logits of any tokens
    chunks.py    the loop over the chunks, and its place in autograd
    logits.py    the tensor that stands for the logits
    ops.py       the ops that work on each token's logits
    views.py     the ops that pick and arrange tokens and words
    losses.py    torch's loss functions
    tiles.py     TRL's own losses, which never call the head
    block.py     the hooks on the model, and the errors
"""

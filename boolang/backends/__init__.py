"""Token sequences in, logits out. Nothing in here knows the language."""

"""Models of transformers, PEFT and diffusers, whose files name and arrange weights otherwise than they do.

Each library translates its own keys, so nothing here knows an architecture. Start with library.py, which says
what is asked of one. conventions.py uses that to restore as `from_pretrained` does, and saving.py to store
what `save_pretrained` would.
"""

"""A model-based test of the eight promises.

`cases` generates graphs, transformers and reader programs. `world` builds them, and records what
the nodes really did. `session` plays a reader program, and `promises` compares the two.
"""

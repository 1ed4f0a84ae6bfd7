"""Random chats, played against a model of what really happened in them.

`ledger` is that model, and judges. `world` decides where a run breaks off. `provider` stands for
the model APIs, `agents` are the graphs, `clients` the ways to reach them, and `player` is the user.
"""

"""What a LangGraph project expects of its server, besides running a graph.

default_store   the Store of an app that was given none
factories       graphs that a function builds for each run
stores          LangGraph's Store and checkpointer, in SQLite and PostgreSQL
"""

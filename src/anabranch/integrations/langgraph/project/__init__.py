"""What a LangGraph project expects of its server, besides running a graph.

factories    graphs that a function builds for each run
stores       LangGraph's Store and checkpointer, in SQLite and PostgreSQL
threads      copies threads out of a checkpointer
"""

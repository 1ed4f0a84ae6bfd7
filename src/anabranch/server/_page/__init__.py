"""The page on which a person tries and inspects the served graphs.

files      sends `static/`, the page itself, under its content security policy
routes     what the page asks that LangGraph's routes do not answer
watching   the stream of one thread: its stored state, and each run from the event log
questions  names what a thread waits for, so that a late answer cannot meet a new question
encoder    the frames of that stream, made by a `Tracker`
"""

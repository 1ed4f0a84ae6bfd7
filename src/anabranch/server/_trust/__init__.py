"""Who may do what. A caller is the operator, who may write anything, or an end user.

An end user adds their own messages and input keys, answers pending questions, gives the results
of client-side tools, and edits or regenerates from the start of a turn. They never author or
replace what the graph wrote, or go back to where a finished effect would happen again.

    callers     which of the two has sent a request, and a guard for the operator's routes
    runs        what an end user's run may be. The runner applies it, whichever route was used.
    messages    what is kept of the messages in an end user's input
"""

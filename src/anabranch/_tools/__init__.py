"""Tools: functions that a model can call, and the node that runs them."""

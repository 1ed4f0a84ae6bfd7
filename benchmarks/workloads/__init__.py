"""Each module here has a `TITLE` and a list of `WORKLOADS`."""

V3, RAW, FLOOR = "LangGraph v3", "LangGraph astream", "bare anyio"

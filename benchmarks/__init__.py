"""anabranch beside its peers. Run `python -m benchmarks --help`."""

import os
import warnings

os.environ["LANGSMITH_TRACING"] = os.environ["LANGCHAIN_TRACING_V2"] = "false"
warnings.filterwarnings("ignore", message=".*v3.*")  # LangGraph deprecates the API that we compare

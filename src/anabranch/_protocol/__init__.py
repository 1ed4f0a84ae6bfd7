"""The vocabulary that every layer shares. Data only: no tasks and no I/O."""

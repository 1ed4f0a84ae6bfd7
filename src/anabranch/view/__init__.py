"""Watch a run: a live tree on a terminal, and plain lines anywhere else."""

try:
    import rich  # noqa: F401
except ImportError as error:
    raise ImportError("The live view needs rich: pip install 'anabranch[cli]'") from error

from anabranch.view._show import show, show_sync

__all__ = ["show", "show_sync"]

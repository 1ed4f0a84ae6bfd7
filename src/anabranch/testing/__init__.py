"""Test graphs without a model, and transformers without a graph."""

from anabranch.testing.events import Transformed, atransform, event, transform
from anabranch.testing.model import ScriptedModel, ScriptedReply

__all__ = ["ScriptedModel", "ScriptedReply", "Transformed", "atransform", "event", "transform"]

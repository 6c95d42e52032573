"""Run a model of whole sequences a frame at a time: in Python, as ONNX, or as C."""

from backthrough.streaming.live import Stream, stream, stream_within
from backthrough.streaming.window import WindowModel

__all__ = ["Stream", "WindowModel", "stream", "stream_within"]

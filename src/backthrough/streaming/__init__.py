"""Run a model of whole sequences a frame at a time: in Python, as ONNX, or as C."""

from backthrough.streaming.live import Stream, stream, stream_within

__all__ = ["Stream", "stream", "stream_within"]

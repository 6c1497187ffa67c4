"""Writes scalars and validation images as TensorBoard events."""

import io
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.event_file_writer import EventFileWriter


def _render_example(example: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return images [H, W, 1 or 3] from 0 to 1. Heights share the target's range, and logits become probabilities."""
    images = {name: example[name].astype(np.float32) for name in ("input", "prediction", "target")}
    images["input"] = images["input"][..., : 3 if images["input"].shape[-1] >= 3 else 1]
    target = images["target"][example["valid"]]
    ranges = dict.fromkeys(images, (target.min(), target.max()) if target.size else (0, 1))
    if example["target"].dtype == bool:
        images["prediction"] = (1 + np.tanh(images["prediction"] / 2)) / 2
        ranges = {"input": (images["input"].min(), images["input"].max()), "prediction": (0, 1), "target": (0, 1)}
    return {
        name: np.nan_to_num((images[name].clip(low, high) - low) / max(high - low, 1e-6))
        for name, (low, high) in ranges.items()
    }


class TensorBoardWriter:
    """Appends an event file to `directory`. TensorBoard hides the events of earlier files after `start_step`."""

    def __init__(self, directory: Path, start_step: int) -> None:
        self._writer = EventFileWriter(str(directory), flush_secs=10)
        self._add_event(start_step + 1 if start_step else 0, session_log=SessionLog(status=SessionLog.START))

    def _add_event(self, step: int, **content: Any) -> None:
        self._writer.add_event(Event(wall_time=time.time(), step=step, **content))

    def add_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in scalars.items()]
        self._add_event(step, summary=Summary(value=values))

    def add_example(self, step: int, example: Mapping[str, np.ndarray]) -> None:
        """Draw the "input", "prediction" and "target" [H, W, C] of one validation sample."""
        values = []
        for name, image in _render_example(example).items():
            height, width, _ = image.shape
            png = io.BytesIO()
            Image.fromarray(np.broadcast_to(255 * image, (height, width, 3)).astype(np.uint8)).save(png, "PNG")
            encoded = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=png.getvalue())
            values.append(Summary.Value(tag=f"validation/{name}", image=encoded))
        self._add_event(step, summary=Summary(value=values))

    def close(self) -> None:
        self._writer.close()

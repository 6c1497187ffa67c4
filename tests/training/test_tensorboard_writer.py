import contextlib

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from dem_jax.training.tensorboard_writer import TensorBoardWriter


def test_tensorboard_reads_scalars_and_images(tmp_path):
    mask = np.eye(4, dtype=bool)[..., None]
    example = {"input": np.ones((4, 4, 5)), "prediction": mask - 0.5, "target": mask, "valid": mask}
    with contextlib.closing(TensorBoardWriter(tmp_path, 0)) as writer:
        writer.add_scalars(3, {"loss": 0.5})
        writer.add_example(3, example)
    events = EventAccumulator(str(tmp_path)).Reload()
    assert [(event.step, event.value) for event in events.Scalars("loss")] == [(3, 0.5)]
    assert events.Tags()["images"] == ["validation/input", "validation/prediction", "validation/target"]

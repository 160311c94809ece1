"""What every kind of export gives, and the two kinds that hold a graph."""

import importlib.util
import io
import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from sb3_lab.errors import UserError
from sb3_lab.runs.exporters.capture import capture_graph
from sb3_lab.runs.exporters.graph import OUTPUT, get_graph_inputs, has_state
from sb3_lab.runs.exporters.memory import NEXT_STATE, STATE
from sb3_lab.runs.exporters.observations import Examples


@dataclass
class Export:
    content: bytes
    act: Callable[[Examples], np.ndarray]
    """Runs ``content`` as its user will."""
    usage: list[str]
    notes: list[str] = field(default_factory=list)
    suspect: str = "Does the policy, or the agent's own predict, do something in Python that a graph cannot hold?"
    """The likely cause if its actions differ from the agent's."""


def to_pt2(agent: Any, examples: Examples, name: str) -> Export:
    file = io.BytesIO()
    with _suppress_logs():
        torch.export.save(capture_graph(agent, examples), file)
        policy = torch.export.load(io.BytesIO(file.getvalue())).module()

    def act(rows: Examples) -> np.ndarray:
        outputs = policy(*map(torch.from_numpy, get_graph_inputs(rows).values()))
        return (outputs[0] if has_state(examples) else outputs).numpy()

    arguments = ", ".join(f"torch.as_tensor({batch})" for batch in _format_input_expressions(examples).values())
    usage = ["import numpy as np, torch", f"policy = torch.export.load({name!r}).module()", *_format_reset(examples)]
    if has_state(examples):
        usage.append(f"action, state = (batch[0].numpy() for batch in policy({arguments}))")
    else:
        usage.append(f"action = policy({arguments})[0].numpy()")
    return Export(file.getvalue(), act, usage, _describe_inputs(examples))


def check_onnx_runtime() -> None:
    if importlib.util.find_spec("onnxruntime") is None:
        raise UserError(
            "ONNX export needs onnxruntime to verify the file, and it is not installed (it has no build for "
            "Python 3.15). Use Python 3.14, or export to a .pt2 file."
        )


def to_onnx(agent: Any, examples: Examples, name: str) -> Export:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or else importing it reports to its makers
    import onnxruntime

    output_names = [OUTPUT, NEXT_STATE] if has_state(examples) else [OUTPUT]
    names, options = list(get_graph_inputs(examples)), onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    with _suppress_logs():
        program = capture_graph(agent, examples)
        try:
            converted = torch.onnx.export(program, input_names=names, output_names=output_names, verbose=False)
            assert converted is not None
            content = _strip_metadata(converted.model_proto).SerializeToString()
            session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        except Exception as error:
            cause = str(error.__cause__ or error).strip().splitlines()[0][:200]
            raise UserError(f"ONNX lacks an operation of this policy ({cause}). Export it as .pt2.") from error

    def act(rows: Examples) -> np.ndarray:
        return session.run(None, get_graph_inputs(rows))[0]

    feeds = ", ".join(f"{key!r}: {batch}" for key, batch in _format_input_expressions(examples).items())
    usage = [
        'import os; os.environ["ORT_DISABLE_TELEMETRY"] = "1"',
        "import numpy as np, onnxruntime",
        f"policy = onnxruntime.InferenceSession({name!r})",
        *_format_reset(examples),
    ]
    call = f"policy.run(None, {{{feeds}}})"
    usage.append(f"action, state = (batch[0] for batch in {call})" if has_state(examples) else f"action = {call}[0][0]")
    return Export(content, act, usage, _describe_inputs(examples))


def _format_reset(examples: Examples) -> list[str]:
    if not has_state(examples):
        return []
    return [f"state = np.zeros({get_graph_inputs(examples)[STATE].shape[1]})  # at the start of each episode"]


def _strip_metadata(model: Any) -> Any:
    """With the first axis named, and without torch's notes on where each operation came from."""
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    for part in (model.graph, *model.graph.node):
        part.ClearField("metadata_props")
    model.graph.ClearField("value_info")
    return model


def _format_input_expressions(examples: Examples) -> dict[str, str]:
    """For each input, the code that makes it from the variables ``observation``, ``action_mask`` and ``state``."""
    is_keyed = isinstance(examples.observations, dict)
    variables = [*(f"observation[{key!r}]" for key in examples.observations)] if is_keyed else ["observation"]
    variables += ["action_mask"] * (examples.masks is not None) + [STATE] * has_state(examples)
    inputs = zip(get_graph_inputs(examples).items(), variables, strict=True)
    return {name: f"np.array([{variable}], {rows.dtype.name!r})" for (name, rows), variable in inputs}


def _describe_inputs(examples: Examples) -> list[str]:
    shapes = {
        name: ", ".join(["batch", *map(str, rows.shape[1:])]) for name, rows in get_graph_inputs(examples).items()
    }
    return [f"It takes {', '.join(f'{name} [{shape}]' for name, shape in shapes.items())}."]


@contextmanager
def _suppress_logs() -> Iterator[None]:
    """The exporters remark on their own internals, and on libraries that we do not use."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)

"""Any cell as ONNX's `Scan`, whose body is the cell's step as PyTorch's exporter translates it."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import onnx
import torch
from onnx import compose, helper

from backthrough.cells import Cell
from backthrough.errors import InputError
from backthrough.extras import how_to_install


def scanned(graph: Any, x: str, cell: Cell, opset: int) -> str:
    """Add `cell` along the time-major `x` to a `Graph`, from a state of zero. Returns its (T, B, H) outputs."""
    name = f"scan_{len(graph.nodes)}"
    body = compose.add_prefix_graph(_step(cell, opset), f"{name}/")
    # Scan wants the states before the input, and each step's output after the new states.
    given = list(body.input)
    del body.input[:]
    body.input.extend([*given[1:], given[0]])
    output = body.output.add()
    output.CopyFrom(body.output[0])
    output.name = f"{name}/output"
    body.node.append(helper.make_node("Identity", [body.output[0].name], [output.name]))

    batch = graph.Shape(x, start=1, end=2)
    zeros = [graph.ConstantOfShape(graph.Concat(batch, [width], axis=0)) for width in cell.state_sizes]
    last = [f"{name}_last_{place}" for place in range(len(zeros))]
    graph.nodes.append(helper.make_node("Scan", [*zeros, x], [*last, name], body=body, num_scan_inputs=1))
    return name


def _step(cell: Cell, opset: int) -> onnx.GraphProto:
    """Translate one step, for any size of batch."""
    arguments = tuple(torch.zeros(2, width) for width in (cell.input_size, *cell.state_sizes))
    shapes: Any = torch.export.ShapesCollection()
    for argument in arguments:
        shapes[argument] = {0: torch.export.Dim.DYNAMIC}
    step = deepcopy(cell).cpu().eval()
    try:
        with _quietly():
            traced = torch.export.export(step, arguments, dynamic_shapes=shapes, strict=False)
            program = torch.onnx.export(traced, dynamo=True, opset_version=opset, verbose=False)
    except ModuleNotFoundError as error:
        raise InputError(f"Exporting this cell needs ONNX Script. Run: {how_to_install('export')}") from error
    except Exception as error:  # The step is the user's code, and the exporter has many kinds of error.
        cause = str(error.__cause__ or error).strip().splitlines()[0].rstrip(".")
        raise InputError(
            f"The step of {type(cell).__name__} cannot be written as ONNX: {cause}. A step must not branch on "
            "its data, and may use only operations that torch.onnx.export knows."
        ) from error
    assert program is not None
    body: onnx.GraphProto = program.model_proto.graph
    # The exporter's notes hold lines and paths of the user's code.
    for part in (body, *body.node, *body.input, *body.output, *body.value_info, *body.initializer):
        del part.metadata_props[:]
    return body


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter lists the operators of absent libraries, and warns of its own internals."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)

"""Dynamic int8 quantisation of an ONNX graph."""

from pathlib import Path
from typing import Any

import numpy as np

SMALLEST_SCALE = np.array([1e-6], np.float32)


def quantize(source: Path, target: Path, head: list[str]) -> None:
    """Of the matmuls and the embeddings. The head is small and sensitive, and stays in fp32.

    Weights take 7 bits: with 8, sums overflow on x86 processors without VNNI.
    """
    import onnx
    from onnxruntime.quantization import QuantType, quantize_dynamic

    model = onnx.load(source)
    kept = [node.name for node in model.graph.node if {*node.name.split("/")} & {*head, "pooler"}]
    _scale_by_token(model.graph, kept)
    quantize_dynamic(
        model,
        target,
        op_types_to_quantize=["MatMul", "Gather"],
        per_channel=True,
        reduce_range=True,
        weight_type=QuantType.QInt8,
        nodes_to_exclude=[*kept, *(f"{name}_MatMul" for name in kept)],  # its name for what was a Gemm
        use_external_data_format=len([*source.parent.iterdir()]) > 1,
    )


def _scale_by_token(graph: Any, kept: list[str]) -> None:
    """Rewrites `x @ W` as `(x / s) @ W * s`, where s is each token's largest value, for the maps that narrow.

    onnxruntime gives all tokens one scale. A few have huge values in a feed-forward block, and the rest would round
    to nothing.
    """
    from onnx import helper, numpy_helper

    narrowing = {one.name for one in graph.initializer if len(one.dims) == 2 and one.dims[0] > one.dims[1]}
    nodes = []
    for node in graph.node:
        if node.op_type != "MatMul" or node.input[1] not in narrowing or node.name in kept:
            nodes.append(node)
            continue
        (inputs, weight), [output] = node.input, node.output
        floor, sizes, largest, scale, scaled, product = (
            f"{output}_{step}" for step in ("floor", "sizes", "largest", "scale", "scaled", "product")
        )
        nodes += [
            helper.make_node("Constant", [], [floor], value=numpy_helper.from_array(SMALLEST_SCALE)),
            helper.make_node("Abs", [inputs], [sizes]),
            helper.make_node("ReduceMax", [sizes], [largest], axes=[-1]),
            helper.make_node("Max", [largest, floor], [scale]),
            helper.make_node("Div", [inputs, scale], [scaled]),
            helper.make_node("MatMul", [scaled, weight], [product], node.name),
            helper.make_node("Mul", [product, scale], [output]),
        ]
    graph.ClearField("node")
    graph.node.extend(nodes)

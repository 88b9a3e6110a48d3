"""Quantising a graph in which one token has huge values."""

import numpy as np
import pytest

from stillhouse.exporting import int8

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")


def test_one_huge_token_does_not_round_the_others_away(tmp_path):
    random = np.random.default_rng(0)
    weight, tokens = (random.normal(size=shape).astype(np.float32) for shape in ((64, 16), (1, 5, 64)))
    tokens[0, 0] *= 1000
    tokens[0, 4] = 0
    ends = [[onnx.helper.make_tensor_value_info(name, 1, [1, 5, width])] for name, width in (("x", 64), ("y", 16))]
    node = onnx.helper.make_node("MatMul", ["x", "w"], ["y"], "/fc2/MatMul")
    graph = onnx.helper.make_graph([node], "block", *ends, [onnx.numpy_helper.from_array(weight, "w")])
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, tmp_path / "fp32.onnx")

    int8.quantize(tmp_path / "fp32.onnx", small := tmp_path / "int8.onnx", [])
    assert "MatMulInteger" in {node.op_type for node in onnx.load(small).graph.node}
    [found], wanted = onnxruntime.InferenceSession(small).run(None, {"x": tokens}), tokens @ weight
    assert (np.linalg.norm(found - wanted, axis=-1) <= 0.03 * np.linalg.norm(wanted, axis=-1)).all()

"""Incremental construction of an ONNX graph."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fasttrees.utils.limits import check_limit
from fasttrees.utils.optional_imports import import_optional

if TYPE_CHECKING:
    import onnx

ML_DOMAIN = "ai.onnx.ml"
OPSET_VERSIONS = {"": 21, ML_DOMAIN: 5}
IR_VERSION = 10
MAX_ONNX_BYTES = 2**31 - 2**24  # the protocol buffer size limit, minus a margin for names


class GraphBuilder:
    """Builds an ONNX model one node at a time. Graph values are referred to by name.

    Generated names never collide with `reserved_names`, the names of the graph's inputs.
    """

    def __init__(self, reserved_names: list[str]) -> None:
        self._onnx = import_optional("onnx")
        self._used_names = set(reserved_names)
        self._n_tensor_bytes = 0
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []

    def _make_unique_name(self, name: str) -> str:
        while name in self._used_names:
            name += "_"
        self._used_names.add(name)
        return name

    def _get_tensor_type(self, dtype: DTypeLike) -> int:
        return self._onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

    def _make_tensor(self, values: ArrayLike, name: str = "") -> "onnx.TensorProto":
        array = np.asarray(values)
        self._n_tensor_bytes += array.nbytes
        check_limit(self._n_tensor_bytes, MAX_ONNX_BYTES, "bytes for an ONNX model")
        return self._onnx.numpy_helper.from_array(array, name)

    def _resolve_operand(self, operand: ArrayLike) -> str:
        if isinstance(operand, str):
            return operand
        name = self._make_unique_name(f"constant {len(self._constants)}")
        self._constants.append(self._make_tensor(operand, name))
        return name

    def _make_value_info(
        self, name: str, dtype: DTypeLike, *row_shape: int
    ) -> "onnx.ValueInfoProto":
        tensor_type = self._get_tensor_type(dtype)
        return self._onnx.helper.make_tensor_value_info(name, tensor_type, ["rows", *row_shape])

    def add_input(self, name: str, dtype: DTypeLike, n_columns: int) -> str:
        """Declare a graph input of shape (n_rows, n_columns), and return its name."""
        self._inputs.append(self._make_value_info(name, dtype, n_columns))
        return name

    def add_output(self, name: str, value: str, dtype: DTypeLike, *row_shape: int) -> None:
        """Declare `value` as a graph output of shape (n_rows, *row_shape)."""
        name = self._make_unique_name(name)
        self._nodes.append(self._onnx.helper.make_node("Identity", [value], [name]))
        self._outputs.append(self._make_value_info(name, dtype, *row_shape))

    def add_node(
        self, operator: str, *operands: ArrayLike, domain: str = "", **attributes: object
    ) -> str:
        """Add a node and return the name of its first output.

        A string operand names a graph value, and any other operand becomes a constant.
        Attributes that are NumPy arrays become tensors.
        """
        n_outputs = 2 if operator == "TopK" else 1
        output_names = [
            self._make_unique_name(f"{operator} {len(self._nodes)}") for _ in range(n_outputs)
        ]
        onnx_attributes = {
            name: self._make_tensor(value) if isinstance(value, np.ndarray) else value
            for name, value in attributes.items()
        }
        input_names = [self._resolve_operand(operand) for operand in operands]
        node = self._onnx.helper.make_node(
            operator, input_names, output_names, domain=domain, **onnx_attributes
        )
        self._nodes.append(node)
        return output_names[0]

    def add_cast(self, value: str, dtype: DTypeLike) -> str:
        """Add a node that casts `value` to `dtype`, and return the name of its output."""
        return self.add_node("Cast", value, to=self._get_tensor_type(dtype))

    def build_model(self, name: str) -> "onnx.ModelProto":
        """Return the finished model, whose graph is called `name`."""
        helper = self._onnx.helper
        graph = helper.make_graph(self._nodes, name, self._inputs, self._outputs, self._constants)
        opsets = [
            helper.make_opsetid(domain, version) for domain, version in OPSET_VERSIONS.items()
        ]
        model = helper.make_model(
            graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="fasttrees"
        )
        check_limit(model.ByteSize(), MAX_ONNX_BYTES, "bytes for an ONNX model")
        return model

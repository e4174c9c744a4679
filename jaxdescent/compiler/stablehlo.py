"""Reads a StableHLO module into a `Region`. Nothing else in the engine touches MLIR."""

from collections import ChainMap
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from jaxdescent.compiler.decompositions import LARGEST_MATRIX, LONGEST_SORT
from jaxdescent.compiler.graph import Node, Region
from jaxdescent.core.errors import UnsupportedError

_BEYOND_A_LIMIT = {  # smaller ones were decomposed
    "sort": f"a sort of over {LONGEST_SORT} elements",
    "top_k": f"top_k among over {LONGEST_SORT} elements",
    "potrf": f"a Cholesky factorization of over {LARGEST_MATRIX} rows",
    "trsm": f"a triangular solve of over {LARGEST_MATRIX} rows",
}

_DTYPES = {"f32": "float32", "f64": "float64", "i1": "bool"} | {
    f"{short}{bits}": f"{long}{bits}"
    for short, long in (("i", "int"), ("ui", "uint"))
    for bits in (8, 16, 32, 64)
}
_DIMENSIONS = {
    "dot_general": ("dot_dimension_numbers", stablehlo.DotDimensionNumbers),
    "gather": ("dimension_numbers", stablehlo.GatherDimensionNumbers),
    "scatter": ("scatter_dimension_numbers", stablehlo.ScatterDimensionNumbers),
    "convolution": ("dimension_numbers", stablehlo.ConvDimensionNumbers),
}
_PASS_THROUGH = {"optimization_barrier", "sharding_constraint"}
# How JAX spells the comparison of argmax and argmin.
_ARG_REDUCTION = ["compare", "compare", "or", "compare", "compare", "and", "or", "select", "select"]

Scope = ChainMap[Any, Node]


def _name(op: Any) -> str:
    return op.name.partition(".")[2]


def _operations(region: Any) -> list[Any]:
    return [view.operation for view in region.blocks[0].operations]


def _node(op: str, value: Any, operands: Any = (), /, **attributes: Any) -> Node:
    if not isinstance(value.type, ir.RankedTensorType):
        raise UnsupportedError(f"a side effect ({op})")
    element = str(value.type.element_type)
    if element not in _DTYPES:
        raise UnsupportedError(f"the type {element} (in {op})")
    return Node(op, tuple(value.type.shape), _DTYPES[element], tuple(operands), attributes)


def _direction(op: Any) -> str:
    return stablehlo.ComparisonDirectionAttr(op.attributes["comparison_direction"]).value


def _attributes(op: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key in op.attributes:
        attribute = op.attributes[key]
        if isinstance(attribute, ir.DenseI64ArrayAttr | ir.DenseBoolArrayAttr):
            found[key] = tuple(attribute)
        elif isinstance(attribute, ir.IntegerAttr):
            found[key] = attribute.value
        elif isinstance(attribute, ir.DenseElementsAttr):
            found[key] = _dense(attribute)
    if _name(op) in _DIMENSIONS:
        key, kind = _DIMENSIONS[_name(op)]
        numbers = kind(op.attributes[key])
        fields = [name for name in vars(kind) if "dim" in name or name.endswith("_map")]
        found |= {name: getattr(numbers, name) for name in fields}
    if "algorithm" in op.attributes:
        raise UnsupportedError("dot_general with a set algorithm")
    if _name(op) == "compare":
        found["direction"] = _direction(op)
        if "compare_type" in op.attributes and "TOTALORDER" in str(op.attributes["compare_type"]):
            raise UnsupportedError("compare in total order")
    return found


def _dense(attribute: Any) -> np.ndarray:
    element, shape = str(attribute.type.element_type), attribute.type.shape
    if element not in _DTYPES:
        raise UnsupportedError(f"the type {element} (in constant)")
    if attribute.is_splat:
        value = attribute.get_splat_value().value
        wide = np.array(value % 2**64, np.uint64) if element[0] != "f" else np.array(value)
        return np.broadcast_to(wide.astype(_DTYPES[element]), shape)
    values = list(attribute) if element == "i1" else attribute
    return np.array(values).astype(_DTYPES[element]).reshape(shape)


def _combiner(op: Any) -> str:
    """The one operation in the region of a reduction or scatter; "set" if it takes the update."""
    *body, end = _operations(op.regions[0])
    arguments = list(op.regions[0].blocks[0].arguments)
    if not body and list(end.operands) == arguments[1:]:
        return "set"
    if len(body) == 1 and set(body[0].operands) == set(arguments):
        commutative = ("add", "multiply", "maximum", "minimum", "and", "or")
        if _name(body[0]) in commutative and list(end.operands) == list(body[0].results):
            return _name(body[0])
    raise UnsupportedError(f"{_name(op)} with a custom combiner")


def _only_counts(test: Region, body: Region) -> bool:
    """Whether it is a scan: `while i < constant: i += 1`."""
    (check,) = test.results
    if check.attributes.get("direction") != "LT" or check.operands[1].op != "constant":
        return False
    for counter, before, after in zip(test.arguments, body.arguments, body.results, strict=True):
        if counter is check.operands[0] and after.op == "add" and counter.dtype.startswith("int"):
            start, step = after.operands
            return start is before and step.op == "constant" and step.attributes["value"] == 1
    return False


class _Reader:
    def __init__(self, module: Any):
        self._branches: tuple[tuple[Node, int], ...] = ()  # around the operation that is read
        operations = [view.operation for view in module.body.operations]
        self.functions = {
            op.attributes["sym_name"].value: op for op in operations if op.name == "func.func"
        }

    def inline(
        self, region: Any, arguments: list[Node], scope: Scope, nodes: list[Node]
    ) -> list[Node]:
        """Add the region's operations to `nodes`, and give what it returns."""
        scope = scope.new_child(dict(zip(region.blocks[0].arguments, arguments, strict=True)))
        *body, end = _operations(region)
        for op in body:
            results = self._read(op, [scope[value] for value in op.operands], scope, nodes)
            scope.update(zip(op.results, results, strict=True))
        return [scope[value] for value in end.operands]

    def region(self, region: Any, scope: Scope) -> Region:
        arguments = [_node("argument", value) for value in region.blocks[0].arguments]
        nodes: list[Node] = []
        return Region(arguments, nodes, self.inline(region, arguments, scope, nodes))

    def _read(self, op: Any, operands: list[Node], scope: Scope, nodes: list[Node]) -> list[Node]:
        name = _name(op)
        if name in _PASS_THROUGH:
            return operands
        if (
            name == "composite"
            and op.attributes["name"].value.startswith("chlo.")
            and len(operands) == 1
        ):
            name = op.attributes["name"].value.removeprefix("chlo.")
        if name in ("call", "composite"):
            callee = op.attributes["callee" if name == "call" else "decomposition"].value
            return self.inline(self.functions[callee].regions[0], operands, ChainMap(), nodes)
        if name == "while":
            return self._while(op, operands, scope, nodes)
        if name == "custom_call" and "lgamma" in op.attributes["call_target_name"].value:
            name = "lgamma"  # JAX's own lowerings bring it in after the decompositions
        if name == "custom_call":
            target = op.attributes["call_target_name"].value
            known = (words for word, words in _BEYOND_A_LIMIT.items() if word in target)
            raise UnsupportedError(next(known, f"custom_call {target}"))
        if name == "case":
            # As under vmap, every branch runs and the results are selected.
            branches, outer = [], self._branches
            for number, region in enumerate(op.regions):
                self._branches = (*outer, (operands[0], number))
                branches.append(self.inline(region, [], scope, nodes))
            self._branches = outer
            choices = zip(op.results, *branches, strict=True)
            made = [_node("case", value, [*operands, *options]) for value, *options in choices]
        elif name == "reduce" and len(op.results) == 2:
            made = self._arg_reduction(op, operands)
        elif len(op.results) == 1 and (
            not op.regions or name in ("reduce", "reduce_window", "scatter")
        ):
            combiner = {"combiner": _combiner(op)} if op.regions else {}
            made = [_node(name, op.results[0], operands, **_attributes(op), **combiner)]
        else:
            several = f"{name} over several arrays" if len(op.results) > 1 else name
            raise UnsupportedError(_BEYOND_A_LIMIT.get(name, several))
        nodes += made
        return made

    def _arg_reduction(self, op: Any, operands: list[Node]) -> list[Node]:
        body = _operations(op.regions[0])[:-1]
        if list(map(_name, body)) != _ARG_REDUCTION or operands[1].op != "iota":
            raise UnsupportedError("reduce over several arrays")
        combiner = "maximum" if _direction(body[0]) == "GT" else "minimum"
        extreme = _node(
            "reduce", op.results[0], operands[::2], combiner=combiner, **_attributes(op)
        )
        return [
            extreme,
            _node("position", op.results[1], [operands[0], extreme], **_attributes(op)),
        ]

    def _while(self, op: Any, starts: list[Node], scope: Scope, nodes: list[Node]) -> list[Node]:
        test, body = (self.region(region, scope) for region in op.regions)
        # JAX threads constants, the data among them, through its loops; they must not be copied.
        changing = [i for i, result in enumerate(body.results) if result is not body.arguments[i]]
        for region in (test, body):
            for i, argument in enumerate(region.arguments):
                if i not in changing:
                    argument.op, argument.operands = "alias", (starts[i],)
                    region.nodes.insert(0, argument)
            region.arguments = [region.arguments[i] for i in changing]
        body.results = [body.results[i] for i in changing]
        ends = {i: _node("argument", op.results[i]) for i in changing}
        attributes = {"test": test, "body": body, "ends": list(ends.values())}
        # In a branch that is not taken, a loop that does not just count might never end.
        attributes["branches"] = () if _only_counts(test, body) else self._branches
        nodes.append(Node("while", (), "bool", tuple(starts[i] for i in changing), attributes))
        return [ends.get(i, start) for i, start in enumerate(starts)]


def read_module(module: Any) -> Region:
    """The main function of `jax.jit(f, keep_unused=True).lower(...).compiler_ir("stablehlo")`."""
    with module.context:
        reader = _Reader(module)
        return reader.region(reader.functions["main"].regions[0], ChainMap())

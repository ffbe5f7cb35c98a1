"""The graph of what a traced function does to a (query, key) pair, and its text for the library.

kernels/variants/expression.hpp defines the instructions.
"""

from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

HEAD, QUERY, KEY, PAIR = 0, 1, 2, 3
"""The sides that a value depends on, as bits. Any value may also depend on the sequence and the head."""

MOST_INSTRUCTIONS = 256  # the library's limit
_SIDE_NAMES = "head", "query", "key"


class Traced(NamedTuple):
    """A function as the library takes it. See include/foveal/expression.hpp."""

    expression: str = ""
    head_ints: Tensor | None = None
    query_ints: Tensor | None = None
    key_ints: Tensor | None = None
    table_ints: Tensor | None = None
    head_floats: Tensor | None = None
    query_floats: Tensor | None = None
    key_floats: Tensor | None = None
    table_floats: Tensor | None = None


def refuse(is_score: bool, reason: str) -> NoReturn:
    if is_score:
        raise ValueError(
            f"score_mod cannot be traced: {reason}. If it cannot be rewritten, compute the term as a tensor "
            "and pass it as `bias`, or use Mask.from_dense if it only hides keys"
        )
    raise ValueError(
        f"the mask function cannot be traced: {reason}. If it cannot be rewritten, compute the mask as a "
        "tensor and use Mask.from_dense"
    )


class Node:
    """An instruction, or one of four that `assemble` resolves, with a `payload`:

    - "feature": (side, tensor [B or 1, H or 1, tokens or 1]);
    - "constant": (number, the dtype that holds it);
    - "offset": a table, whose first place among all tables it gives;
    - "rounded": the dtype, other than float32, in which PyTorch would hold its operand.

    The operators make instructions of their left operand's type, and literals of Python's numbers.
    """

    def __init__(self, name: str, is_float: bool, operands: tuple = (), payload: Any = None) -> None:
        self.name, self.is_float, self.operands, self.payload = name, is_float, operands, payload
        self.number = -1

    def with_(self, name: str, other: Any, compares: bool = False) -> "Node":
        is_float = self.is_float
        operands = self, other if isinstance(other, Node) else literal(other, is_float)
        return Node("f" + name if is_float else name, is_float and not compares, operands)

    def __add__(self, other: Any) -> "Node":
        return self.with_("add", other)

    def __sub__(self, other: Any) -> "Node":
        return self.with_("sub", other)

    def __mul__(self, other: Any) -> "Node":
        return self.with_("mul", other)

    def __truediv__(self, other: Any) -> "Node":
        return self.with_("div", other)

    def __and__(self, other: Any) -> "Node":
        return self.with_("and", other)

    def __or__(self, other: Any) -> "Node":
        return self.with_("or", other)

    def __xor__(self, other: Any) -> "Node":
        return self.with_("xor", other)

    def __neg__(self) -> "Node":
        return self * -1 if self.is_float else literal(0, False) - self

    def below(self, other: Any) -> "Node":
        return self.with_("lt", other, True)

    def at_most(self, other: Any) -> "Node":
        return self.with_("le", other, True)

    def equals(self, other: Any) -> "Node":
        return self.with_("eq", other, True)

    def then(self, name: str) -> "Node":
        """A function of one float."""
        return Node(name, True, (self,))

    def choose(self, yes: "Node", no: "Node") -> "Node":
        return Node("fwhere" if yes.is_float else "where", yes.is_float, (self, yes, no))


def literal(number: float, is_float: bool = True) -> Node:
    """It is part of the text, and so of the kernel. The function's own numbers are constants instead."""
    return Node("float" if is_float else "int", is_float, (), number)


def assemble(result: Node, is_score: bool, device: torch.device) -> Traced:
    """Numbers what `result` depends on, depth first, with each distinct instruction once."""
    features = _Features(device)
    numbers: dict[str, int] = {}
    stack = [result]
    while stack:
        node = stack[-1]
        waiting = [operand for operand in node.operands if operand.number < 0]
        if waiting:
            stack.append(waiting[0])
            continue
        stack.pop()
        if node.name == "rounded":
            _check_precision(node.payload, is_score)
            node.number = node.operands[0].number
            continue
        if node.payload is None:
            text = " ".join([node.name] + [str(operand.number) for operand in node.operands])
        else:
            text = features.read(node)
        if text not in numbers:
            numbers[text] = len(numbers)
        node.number = numbers[text]
    if len(numbers) > MOST_INSTRUCTIONS:
        refuse(is_score, f"it takes {len(numbers)} operations a pair, and the limit is {MOST_INSTRUCTIONS}")
    return Traced(";".join(list(numbers)), *features.tensors(False), *features.tensors(True))


def _check_precision(dtype: torch.dtype, is_score: bool) -> None:
    """More precision does a score no harm, but it would move the edges of a mask."""
    if dtype == torch.float64 or not is_score:
        refuse(
            is_score,
            f"it combines a query and a key in {dtype}, and the kernels compute in float32 (call .float() "
            "on the captured tensors)",
        )


class _Features:
    """Collects the tensors that an expression reads. Its lists are for integers, and then for floats."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.columns: list[list[list[Tensor]]] = [[[], [], []], [[], [], []]]
        self.tables: list[list[tuple[Tensor, str]]] = [[], []]

    def read(self, node: Node) -> str:
        """The instruction for a node with a payload."""
        if node.name == "feature":
            return self._add(node.is_float, *node.payload)
        if node.name == "constant":
            return self._add_constant(node.is_float, *node.payload)
        if node.name == "offset":
            return self._add_table(node.payload)
        return f"{node.name} {node.payload}"

    def _add(self, is_float: bool, side: int, tensor: Tensor) -> str:
        columns = self.columns[int(is_float)][side]
        columns.append(tensor)
        return f"{_SIDE_NAMES[side]}_{'float' if is_float else 'int'} {len(columns) - 1}"

    def _add_constant(self, is_float: bool, number: float, dtype: torch.dtype) -> str:
        # Unlike a copy from the host, this neither waits for the GPU nor breaks a CUDA graph's capture.
        if is_float and torch.compiler.is_dynamo_compiling():  # `full` would recompile for each new float.
            tensor = (torch.ones(1, 1, 1, dtype=torch.float32, device=self.device) * number).to(dtype)
        else:
            tensor = torch.full((1, 1, 1), number, dtype=dtype, device=self.device)
        return self._add(is_float, HEAD, tensor)

    def _add_table(self, table: Tensor) -> str:
        tables, offset = self.tables[int(table.is_floating_point())], 0
        for other, text in tables:
            if other is table:
                return text
            offset += other.numel()
        tables.append((table, self._add_constant(False, offset, torch.int64)))
        return tables[-1][1]

    def tensors(self, is_float: bool) -> list[Tensor | None]:
        """Of the heads, the queries, the keys and the tables."""
        dtype = torch.float32 if is_float else torch.int64
        head, query, key = [_stack(columns, dtype) for columns in self.columns[int(is_float)]]
        tables = [table for table, _ in self.tables[int(is_float)]]
        return [None if head is None else head.squeeze(3), query, key, _join(tables) if tables else None]


def _stack(columns: list[Tensor], dtype: torch.dtype) -> Tensor | None:
    if not columns:
        return None
    columns = [column if column.dtype == dtype else column.to(dtype) for column in columns]
    return columns[0].unsqueeze(2) if len(columns) == 1 else torch.stack(torch.broadcast_tensors(*columns), 2)


def _join(tables: list[Tensor]) -> Tensor:
    if tables[0].is_floating_point():
        dtype = torch.float32
    elif all(table.dtype in (torch.bool, torch.uint8) for table in tables):
        dtype = torch.uint8
    else:
        dtype = torch.int64 if any(table.dtype == torch.int64 for table in tables) else torch.int32
    flat = [table.to(dtype).reshape(-1) for table in tables]
    return flat[0] if len(flat) == 1 else torch.cat(flat)

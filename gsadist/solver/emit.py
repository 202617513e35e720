"""Writes expression graphs as LLVM IR on vectors, one run per lane.

All memory is one array of vectors, addressed by slot; slot 0 stays 0. Only numbers and slot
offsets reach the IR, never a name from a model.
"""

import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count

from gsadist.models.graph import COMPARISONS, Node, walk

LANES = 8
VECTOR, MASK, INTEGERS = (f"<{LANES} x {kind}>" for kind in ("double", "i1", "i64"))

_BINARY = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_PREDICATES = {"lt": "olt", "le": "ole", "eq": "oeq", "ne": "une"}
_INTRINSICS = {"abs": "fabs", "floor": "floor", "sqrt": "sqrt"}
#: Integer operations on the bits of two doubles.
_BITWISE = {"bits_shl": "shl", "bits_lshr": "lshr", "bits_or": "or", "bits_and": "and",
            "bits_sub": "sub"}  # fmt: skip
#: LLVM's time grows faster than a basic block's length, so long code is cut into blocks.
_BLOCK = 2000

#: A slot of the work array, or a slot counted from another pointer.
Place = int | tuple[str, int]


class Module:
    def __init__(self) -> None:
        self.declarations = {
            f"declare {VECTOR} @llvm.{name}.v{LANES}f64({VECTOR})": None
            for name in _INTRINSICS.values()
        }
        self.library_functions: set[str] = set()
        self.functions: list[Function] = []

    def function(self, name: str, *, arguments: str = "", mask: int | None = None) -> "Function":
        """With `mask`, the slot of a truth value, lanes where it is 0 are left as they are."""
        self.functions.append(Function(self, name, arguments, mask))
        return self.functions[-1]

    def table(self, name: str, numbers: list[int]) -> str:
        """Define a constant array of 32-bit integers; returns its name."""
        data = "\\" + struct.pack(f"{len(numbers)}i", *numbers).hex("\\")
        kind = f"[{4 * len(numbers)} x i8]"
        self.declarations[f'@{name} = internal constant {kind} c"{data}", align 16'] = None
        return f"@{name}"

    def library_call(self, name: str, arity: int) -> None:
        """Define @each_name, which calls C's function for the active lanes alone."""
        self.library_functions.add(name)
        vectors = "".join(f", {VECTOR} %x{i}" for i in range(arity))
        picks = "\n".join(f"%s{i} = extractelement {VECTOR} %x{i}, i32 %lane" for i in range(arity))
        scalars = ", ".join(f"double %s{i}" for i in range(arity))
        self.declarations[f"declare double @gsadist_{name}({', '.join(['double'] * arity)})"] = None
        self.declarations[
            f"""define internal {VECTOR} @each_{name}({VECTOR} %on{vectors}) {{
entry: br label %top
top: %lane = phi i32 [0, %entry], [%following, %next]
%before = phi {VECTOR} [zeroinitializer, %entry], [%after, %next]
%flag = extractelement {VECTOR} %on, i32 %lane
%active = fcmp une double %flag, 0.0
br i1 %active, label %call, label %next
call: {picks}
%value = call double @gsadist_{name}({scalars})
%filled = insertelement {VECTOR} %before, double %value, i32 %lane
br label %next
next: %after = phi {VECTOR} [%before, %top], [%filled, %call]
%following = add i32 %lane, 1
%more = icmp ult i32 %following, {LANES}
br i1 %more, label %top, label %done
done: ret {VECTOR} %after
}}"""
        ] = None

    def __str__(self) -> str:
        return "\n".join([*self.declarations, *map(str, self.functions)])


def _splat(value: float) -> str:
    return f"splat (double 0x{struct.pack('>d', value).hex()})"


class Function:
    """`void name(ptr %work, ...)`, built from groups of assignments."""

    def __init__(self, module: Module, name: str, arguments: str, mask: int | None):
        self.module, self.name, self.arguments, self.mask = module, name, arguments, mask
        self.lines = ["entry:"]
        self._numbers = count()
        self._label = "entry"
        self._block_start = 0
        self._held: dict[Node, str] = {}

    def __str__(self) -> str:
        wide = '"prefer-vector-width"="512" "min-legal-vector-width"="512"'
        head = f"define void @{self.name}(ptr %work{self.arguments}) nounwind {wide} {{"
        return "\n".join([head, *self.lines, "ret void\n}"])

    def value(self, instruction: str) -> str:
        name = f"%v{next(self._numbers)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def pointer(self, place: Place | tuple[str, str]) -> str:
        base, slot = ("%work", place) if isinstance(place, int) else place
        return self.value(f"getelementptr inbounds {VECTOR}, ptr {base}, i64 {slot}")

    def load(self, place: Place) -> str:
        return self.value(f"load {VECTOR}, ptr {self.pointer(place)}, align 64")

    def lookup(self, table: str, row: str, field: int, width: int) -> str:
        entry = self.value(f"getelementptr [{width} x i32], ptr {table}, i64 {row}, i64 {field}")
        return self.value(f"zext i32 {self.value(f'load i32, ptr {entry}')} to i64")

    def assign(
        self,
        targets: Iterable[tuple[Place, Node]],
        places: Mapping[Node, Place],
        *,
        together: bool = False,
    ) -> None:
        """Compute and store each node. Nodes in `places` are read from there.

        With `together`, nothing is stored until everything has been read.
        """
        values, masks, stores = dict(self._held), dict[Node, str](), []
        for place, root in targets:
            stores.append((place, self._evaluate(root, places, values, masks)))
            if not together:
                self._store(*stores.pop())
        for place, value in stores:
            self._store(place, value)

    def _evaluate(
        self,
        root: Node,
        places: Mapping[Node, Place],
        values: dict[Node, str],
        masks: dict[Node, str],
    ) -> str:
        """`values` and `masks`, for comparisons, hold what is already computed."""

        def operand(node: Node) -> str:
            if node in values:
                return values[node]
            if node in masks:
                return self._select(masks[node], _splat(1), "zeroinitializer")
            return _splat(node.value) if node.op == "number" else self.load(places[node])

        def ready(node: Node) -> bool:
            return node in values or node in masks or node in places or node.op == "number"

        for node in walk([root], ready):
            if ready(node):
                continue
            if node.op == "select":
                test = masks.get(node.args[0]) or self._nonzero(operand(node.args[0]))
                values[node] = self._select(test, *map(operand, node.args[1:]))
            else:
                result = self._operation(node, operand)
                (masks if node.op in COMPARISONS else values)[node] = result
            self._cut_long_block()
        return operand(root)

    def hold(self, nodes: Iterable[Node], places: Mapping[Node, Place]) -> None:
        """Compute these here, and reuse their values until `release`."""
        for node in nodes:
            self._held[node] = self._evaluate(node, places, dict(self._held), {})

    def release(self) -> None:
        self._held = {}

    @contextmanager
    def loop(self, length: int) -> Iterator[str]:
        """Repeat what is emitted inside; yields the name of the counter."""
        n, before = next(self._numbers), self._label
        self._begin(f"loop{n}", f"br label %loop{n}")
        self.lines.append(f"%i{n} = phi i64 [0, %{before}], [%j{n}, %again{n}]")
        yield f"%i{n}"
        self._begin(f"again{n}", f"br label %again{n}")
        self.lines.append(f"%j{n} = add nuw nsw i64 %i{n}, 1")
        more = self.value(f"icmp ult i64 %j{n}, {length}")
        self._begin(f"done{n}", f"br i1 {more}, label %loop{n}, label %done{n}")

    def call(self, name: str, *pointers: str) -> None:
        self.lines.append(
            f"call void @{name}({', '.join(f'ptr {p}' for p in ('%work', *pointers))})"
        )

    def _begin(self, label: str, terminator: str) -> None:
        self.lines += [terminator, f"{label}:"]
        self._label, self._block_start = label, len(self.lines)

    def _cut_long_block(self) -> None:
        if len(self.lines) - self._block_start > _BLOCK:
            # LLVM would merge a plain jump, so branch on something that it cannot know.
            n = next(self._numbers)
            flag = self.value("load volatile i64, ptr %work")
            never = self.value(f"icmp eq i64 {flag}, 1")
            self._begin(f"exit{n}", f"br i1 {never}, label %exit{n}, label %part{n}")
            self._begin(f"part{n}", "ret void")

    def _store(self, place: Place, value: str) -> None:
        if self.mask is not None:
            value = self._select(self._nonzero(self.load(self.mask)), value, self.load(place))
        self.lines.append(f"store {VECTOR} {value}, ptr {self.pointer(place)}, align 64")

    def _nonzero(self, value: str) -> str:
        return self.value(f"fcmp une {VECTOR} {value}, zeroinitializer")

    def _select(self, test: str, a: str, b: str) -> str:
        return self.value(f"select {MASK} {test}, {VECTOR} {a}, {VECTOR} {b}")

    def _operation(self, node: Node, operand: Callable[[Node], str]) -> str:
        op, args = node.op, [operand(arg) for arg in node.args]
        if op in _BINARY:
            # `contract` allows fused multiply-adds; fuller fast-math would break tests for NaN.
            flags = "" if self.mask is not None else "contract "
            return self.value(f"{_BINARY[op]} {flags}{VECTOR} {args[0]}, {args[1]}")
        if op in _PREDICATES:
            return self.value(f"fcmp {_PREDICATES[op]} {VECTOR} {args[0]}, {args[1]}")
        if op == "neg":
            return self.value(f"fneg {VECTOR} {args[0]}")
        if op in ("min", "max"):
            # NaN in either argument gives NaN.
            test = self.value(
                f"fcmp {'olt' if op == 'min' else 'ogt'} {VECTOR} {args[0]}, {args[1]}"
            )
            if node.args[0].op != "number":
                lost = self.value(f"fcmp uno {VECTOR} {args[0]}, {args[0]}")
                test = self.value(f"or {MASK} {test}, {lost}")
            return self._select(test, *args)
        if op in _INTRINSICS:
            return self.value(
                f"call {VECTOR} @llvm.{_INTRINSICS[op]}.v{LANES}f64({VECTOR} {args[0]})"
            )
        if op in _BITWISE:
            a, b = (self.value(f"bitcast {VECTOR} {arg} to {INTEGERS}") for arg in args)
            bits = self.value(f"{_BITWISE[op]} {INTEGERS} {a}, {b}")
            return self.value(f"bitcast {INTEGERS} {bits} to {VECTOR}")
        self.module.library_call(op, len(args))
        active = _splat(1) if self.mask is None else self.load(self.mask)
        vectors = ", ".join(f"{VECTOR} {arg}" for arg in (active, *args))
        return self.value(f"call {VECTOR} @each_{op}({vectors})")

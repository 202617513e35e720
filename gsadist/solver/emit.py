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
VECTOR = f"<{LANES} x double>"

_BINARY = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_PREDICATES = {"lt": "olt", "le": "ole", "eq": "oeq", "ne": "une"}
_INTRINSICS = {"abs": "fabs", "floor": "floor", "sqrt": "sqrt"}
#: Integer operations on the bits of two doubles.
_BITWISE = {"bits_shl": "shl", "bits_lshr": "lshr", "bits_or": "or", "bits_and": "and",
            "bits_sub": "sub"}  # fmt: skip
#: LLVM's time grows faster than a basic block's length, so long code is cut into blocks.
_BLOCK = 2000
#: The arguments that are integers. All others are pointers.
_INTEGERS = ("%count",)
_WIDE = 'nounwind "prefer-vector-width"="512" "min-legal-vector-width"="512"'

#: A slot of the work array, or a slot counted from another pointer.
Place = int | tuple[str, int]


class Module:
    def __init__(self) -> None:
        self.declarations: dict[str, None] = {}
        self.library_functions: set[str] = set()
        self.functions: dict[str, Function] = {}

    def function(self, name: str, *arguments: str, lanes: int = LANES) -> "Function":
        """A function of one lane takes that lane's address in slot 0 for the work array's."""
        self.functions[name] = Function(self, name, arguments, lanes)
        return self.functions[name]

    def table(self, name: str, numbers: list[int]) -> str:
        """Define a constant array of 32-bit integers; returns its name."""
        data = "\\" + struct.pack(f"{len(numbers)}i", *numbers).hex("\\")
        kind = f"[{4 * len(numbers)} x i8]"
        self.declarations[f'@{name} = internal constant {kind} c"{data}", align 16'] = None
        return f"@{name}"

    def library_call(self, name: str, arity: int, lanes: int) -> str:
        """The name of a function that calls C's for each lane."""
        self.library_functions.add(name)
        self.declarations[f"declare double @gsadist_{name}({', '.join(['double'] * arity)})"] = None
        if lanes == 1:
            return f"@gsadist_{name}"
        kind, each = VECTOR, f"@each_{name}"
        vectors = ", ".join(f"{kind} %x{i}" for i in range(arity))
        lines, result = [f"define internal {kind} {each}({vectors}) {_WIDE} {{"], "poison"
        for lane in range(lanes):
            lines += [
                f"%x{i}.{lane} = extractelement {kind} %x{i}, i32 {lane}" for i in range(arity)
            ]
            scalars = ", ".join(f"double %x{i}.{lane}" for i in range(arity))
            lines += [
                f"%y{lane} = call double @gsadist_{name}({scalars})",
                f"%z{lane} = insertelement {kind} {result}, double %y{lane}, i32 {lane}",
            ]
            result = f"%z{lane}"
        self.declarations["\n".join([*lines, f"ret {kind} {result}", "}"])] = None
        return each

    def __str__(self) -> str:
        return "\n".join([*self.declarations, *map(str, self.functions.values())])


class Function:
    """`i64 name(ptr %work, ...)`, built from groups of assignments."""

    def __init__(self, module: Module, name: str, arguments: tuple[str, ...], lanes: int):
        self.module, self.name, self.arguments, self.lanes = module, name, arguments, lanes
        self.vector, self.mask, self.integers = (
            f"<{lanes} x {x}>" if lanes > 1 else x for x in ("double", "i1", "i64")
        )
        self._result = "0"
        self.lines = ["entry:"]
        self._numbers = count()
        self._label = "entry"
        self._block_start = 0

    def signature(self, *values: str) -> str:
        kinds = ["ptr", *("i64" if name in _INTEGERS else "ptr" for name in self.arguments)]
        arguments = ", ".join(map(" ".join, zip(kinds, values, strict=True)))
        return f"i64 @{self.name}({arguments})"

    def __str__(self) -> str:
        head = f"define {self.signature('%work', *self.arguments)} {_WIDE} {{"
        return "\n".join([head, *self.lines, f"ret i64 {self._result}\n}}"])

    def answer(self, test: Node, places: Mapping[Node, Place]) -> None:
        """Return one bit for each lane: whether `test` holds there."""
        self._result = self.value(f"zext i{self.lanes} {self._bits(test, places)} to i64")

    def integer(self, node: Node, places: Mapping[Node, Place]) -> str:
        """A whole number of one lane, to count or address with."""
        return self.value(f"fptosi double {self._evaluate(node, places, {}, {})} to i64")

    def value(self, instruction: str) -> str:
        name = f"%v{next(self._numbers)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def pointer(self, place: Place | tuple[str, str], stride: int = 1) -> str:
        base, slot = ("%work", place) if isinstance(place, int) else place
        return self.value(f"getelementptr inbounds [{stride} x {VECTOR}], ptr {base}, i64 {slot}")

    def element(self, pointer: str, count: int | str) -> str:
        """The address that many single doubles further on."""
        return self.value(f"getelementptr inbounds double, ptr {pointer}, i64 {count}")

    def load(self, place: Place) -> str:
        return self.value(f"load {self.vector}, ptr {self.pointer(place)}, align {8 * self.lanes}")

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
        values, masks, stores = dict[Node, str](), dict[Node, str](), []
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
                return self._select(masks[node], self._number(1), "zeroinitializer")
            return self._number(node.value) if node.op == "number" else self.load(places[node])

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

    @contextmanager
    def loop(self, length: int | str) -> Iterator[str]:
        """Repeat what is emitted inside, at least once; yields the name of the counter."""
        n, before = next(self._numbers), self._label
        self._begin(f"loop{n}", f"br label %loop{n}")
        self.lines.append(f"%i{n} = phi i64 [0, %{before}], [%j{n}, %again{n}]")
        yield f"%i{n}"
        self._begin(f"again{n}", f"br label %again{n}")
        self.lines.append(f"%j{n} = add nuw nsw i64 %i{n}, 1")
        more = self.value(f"icmp ult i64 %j{n}, {length}")
        self._begin(f"done{n}", f"br i1 {more}, label %loop{n}, label %done{n}")

    @contextmanager
    def branch(
        self, test: Node, places: Mapping[Node, Place], *, repeat: bool = False
    ) -> Iterator[None]:
        """Run what is emitted inside if, or while, `test` holds in any lane."""
        n = next(self._numbers)
        self._begin(f"test{n}", f"br label %test{n}")
        holds = self.value(f"icmp ne i{self.lanes} {self._bits(test, places)}, 0")
        self._begin(f"then{n}", f"br i1 {holds}, label %then{n}, label %done{n}")
        yield
        self._begin(f"done{n}", f"br label %{'test' if repeat else 'done'}{n}")

    @contextmanager
    def each_lane(self, bits: int | str) -> Iterator[str]:
        """Repeat what is emitted inside for each bit that is set; yields that lane's address."""
        self.module.declarations["declare i64 @llvm.cttz.i64(i64, i1)"] = None
        n, before = next(self._numbers), self._label
        self._begin(f"test{n}", f"br label %test{n}")
        self.lines.append(f"%i{n} = phi i64 [{bits}, %{before}], [%j{n}, %again{n}]")
        holds = self.value(f"icmp ne i64 %i{n}, 0")
        self._begin(f"then{n}", f"br i1 {holds}, label %then{n}, label %done{n}")
        yield self.element("%work", self.value(f"call i64 @llvm.cttz.i64(i64 %i{n}, i1 true)"))
        self._begin(f"again{n}", f"br label %again{n}")
        self.lines.append(f"%j{n} = and i64 %i{n}, {self.value(f'sub i64 %i{n}, 1')}")
        self._begin(f"done{n}", f"br label %test{n}")

    def call(self, name: str, *arguments: str, work: str = "%work") -> str:
        """Of a function that the module already has; returns its answer."""
        return self.value(f"call {self.module.functions[name].signature(work, *arguments)}")

    def _bits(self, test: Node, places: Mapping[Node, Place]) -> str:
        mask = self._nonzero(self._evaluate(test, places, {}, {}))
        return self.value(f"bitcast {self.mask} {mask} to i{self.lanes}")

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
            self._begin(f"part{n}", "ret i64 0")

    def _store(self, place: Place, value: str) -> None:
        self.lines.append(
            f"store {self.vector} {value}, ptr {self.pointer(place)}, align {8 * self.lanes}"
        )

    def _number(self, value: float) -> str:
        digits = f"0x{struct.pack('>d', value).hex()}"
        return f"splat (double {digits})" if self.lanes > 1 else digits

    def _nonzero(self, value: str) -> str:
        return self.value(f"fcmp une {self.vector} {value}, zeroinitializer")

    def _select(self, test: str, a: str, b: str) -> str:
        return self.value(f"select {self.mask} {test}, {self.vector} {a}, {self.vector} {b}")

    def _operation(self, node: Node, operand: Callable[[Node], str]) -> str:
        op, args = node.op, [operand(arg) for arg in node.args]
        if op in _BINARY:
            # `contract` allows fused multiply-adds; fuller fast-math would break tests for NaN.
            # Doses and switches must round alike wherever they are computed, so they go without.
            flags = "contract " * (self.lanes > 1)
            return self.value(f"{_BINARY[op]} {flags}{self.vector} {args[0]}, {args[1]}")
        if op in _PREDICATES:
            return self.value(f"fcmp {_PREDICATES[op]} {self.vector} {args[0]}, {args[1]}")
        if op == "neg":
            return self.value(f"fneg {self.vector} {args[0]}")
        if op in ("min", "max"):
            # NaN in either argument gives NaN.
            test = self.value(
                f"fcmp {'olt' if op == 'min' else 'ogt'} {self.vector} {args[0]}, {args[1]}"
            )
            if node.args[0].op != "number":
                lost = self.value(f"fcmp uno {self.vector} {args[0]}, {args[0]}")
                test = self.value(f"or {self.mask} {test}, {lost}")
            return self._select(test, *args)
        if op in _INTRINSICS:
            name = f"@llvm.{_INTRINSICS[op]}.{f'v{self.lanes}' * (self.lanes > 1)}f64"
            self.module.declarations[f"declare {self.vector} {name}({self.vector})"] = None
            return self.value(f"call {self.vector} {name}({self.vector} {args[0]})")
        if op in _BITWISE:
            a, b = (self.value(f"bitcast {self.vector} {arg} to {self.integers}") for arg in args)
            bits = self.value(f"{_BITWISE[op]} {self.integers} {a}, {b}")
            return self.value(f"bitcast {self.integers} {bits} to {self.vector}")
        name = self.module.library_call(op, len(args), self.lanes)
        return self.value(
            f"call {self.vector} {name}({', '.join(f'{self.vector} {x}' for x in args)})"
        )

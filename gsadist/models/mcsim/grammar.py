"""The syntax of GNU MCSim's model language."""

import re
from functools import cache

from lark import Lark, Token, Tree, UnexpectedInput

from gsadist.errors import InputError, UnsupportedError

_GRAMMAR = r"""
model: (declaration | block | _statement)*
declaration: target "=" "{" (target? ",")* target? "}"
block: NAME "{" _statement* "}"
_statement: assignment ";" | bare ";" | ";"
assignment: (target | rate) "=" expression
bare: target
target: NAME ("[" INTEGER ("-" INTEGER)? "]")?
rate: "dt" "(" target ")"

?expression: comparison | comparison "?" expression ":" expression -> ternary
?comparison: sum (COMPARE sum)*
?sum: product (SIGN product)*
?product: unary (TIMES unary)*
?unary: atom | SIGN unary
?atom: NUMBER -> number
    | NAME ("[" expression "]")? -> name
    | "dt" "(" expression ")" -> derivative
    | NAME "(" (expression ("," expression)*)? ")" -> call
    | "(" expression ")"

COMPARE: "<=" | ">=" | "==" | "!=" | "<" | ">"
SIGN: "+" | "-"
TIMES: "*" | "/"
NAME: /[A-Za-z_][A-Za-z0-9_]*/
INTEGER: /[0-9]{1,9}/
NUMBER: /([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?/
%ignore /\s+/
"""

_UNSUPPORTED = {
    r"Inline\s*\(": "inline C (Inline)",
    r"CalcDelay\s*\(": "delays (CalcDelay)",
    r"\w+Random\s*\(": "random draws; give the quantity a prior in the study instead",
    r"(SBMLModels|PKTemplate)\s*[(=]": "imports (SBMLModels, PKTemplate)",
}
_HINTS = {"^": "pow(a, b)", "%": "fmod(a, b)", "&": "and(a, b)", "|": "a ternary", "!": "== 0"}


@cache
def _parser() -> Lark:
    return Lark(_GRAMMAR, parser="lalr", start=["model", "expression"], propagate_positions=True)


def _blank(match: re.Match[str]) -> str:
    return "\n" * match[0].count("\n")


def parse_model(text: str, name: str) -> Tree[Token]:
    text = re.sub(r"#.*", "", text)
    end = re.search(r"^[ \t]*End\b", text, re.MULTILINE)
    # These blocks serve only a solver's speed, or R's deSolve; MCSim's results ignore them too.
    body = re.sub(
        r"\b(Jacobian|Jacob|Events|Roots)\s*\{[^{}]*\}",
        _blank,
        text[: end.start() if end else None],
    )
    for pattern, feature in _UNSUPPORTED.items():
        if found := re.search(rf"\b{pattern}", body):
            line = body.count("\n", 0, found.start()) + 1
            raise UnsupportedError(f"{name}, line {line}: gsadist does not support {feature}.")
    tree = parse(body, name, "model")
    if not end:
        last = len(text.splitlines())
        raise InputError(f"{name}, line {last}: the file stops without `End.`. Is it complete?")
    return tree


def parse(text: str, name: str, start: str = "expression") -> Tree[Token]:
    try:
        return _parser().parse(text, start=start)
    except UnexpectedInput as error:
        found = str(getattr(error, "token", None) or getattr(error, "char", ""))[:40]
        problem = f"{found!r} is not expected here" if found else "the text ends too early"
        hint = "Is a semicolon or a bracket missing before it?"
        if found in _HINTS:
            hint = f"MCSim drops a statement with this operator; write {_HINTS[found]}."
        line = f", line {max(error.line or 1, 1)}" if start == "model" else ""
        raise InputError(f"{name}{line}: {problem}. {hint}") from None

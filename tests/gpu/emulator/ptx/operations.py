"""The instructions that work on each lane by itself, with their meaning as C. Its functions are in machine/lanes.h.

An opcode stands here without the modifiers that the translator takes care of: rounding, ftz, sat and relu. An
approximate instruction gives the exact result.
"""

import re
from collections import namedtuple

from .parser import bits_of

Operation = namedtuple("Operation", "number result sources expression")

OPERATIONS = {}
_DISTINCT = {}

_SIGNED, _UNSIGNED, _BITS = ([f"{kind}{bits}" for bits in (16, 32, 64)] for kind in "sub")
_INTEGERS = [*_SIGNED, *_UNSIGNED]
_FLOATS = ["f16", "bf16", "f32", "f64"]
_ORDERS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


def _define(opcode, result, sources, expression):
    meaning = (result.replace("b", "u") if result in _BITS else result, tuple(sources), expression)
    OPERATIONS[opcode] = _DISTINCT.setdefault(meaning, Operation(len(_DISTINCT), *meaning))


def _family(name, types, expression, result=None, is_signless=False, **sources):
    """The operands are a, b, c and d. Each has the instruction's type, unless it is given another."""
    names = sorted(set(re.findall(r"\b[a-d]\b", expression)))
    for type_ in types:
        bits = bits_of(type_)
        own = f"u{bits}" if is_signless or type_ in _BITS else type_
        text = expression.replace("BITS", str(bits))
        _define(f"{name}.{type_}", result or own, [sources.get(each, own) for each in names], text)


def _integer_arithmetic():
    for name, expression in {"add": "a + b", "sub": "a - b", "mul.lo": "a * b", "mad.lo": "a * b + c"}.items():
        _family(name, _INTEGERS, expression, is_signless=True)
    for type_ in _INTEGERS:
        twice = f"{type_[0]}{2 * bits_of(type_)}"
        _family("mul.hi", [type_], f"({twice})a * b >> BITS")
        _family("mad.hi", [type_], f"(({twice})a * b >> BITS) + c")
        if bits_of(type_) < 64:
            _family("mul.wide", [type_], f"({twice})a * b", twice)
            _family("mad.wide", [type_], f"({twice})a * b + c", twice, c=twice)
    # A GPU does not trap on a division, and neither may the host.
    _family("div", _SIGNED, "b == 0 ? -1 : b == -1 ? -a : a / b")
    _family("rem", _SIGNED, "b == 0 ? -1 : b == -1 ? 0 : a % b")
    _family("div", _UNSIGNED, "b ? a / b : ~0ull")
    _family("rem", _UNSIGNED, "b ? a % b : ~0ull")
    _family("neg", _SIGNED, "-a")
    _family("abs", _SIGNED, "a < 0 ? -a : a")
    _family("min", _INTEGERS, "a < b ? a : b")
    _family("max", _INTEGERS, "a > b ? a : b")
    for left in "su":
        for right in "su":
            products = " + ".join(f"({left}8)(a >> {shift}) * ({right}8)(b >> {shift})" for shift in (0, 8, 16, 24))
            _define(f"dp4a.{left}32.{right}32", "u32", ["u32"] * 3, f"c + {products}")
            for half, shift in {"lo": 0, "hi": 16}.items():
                products = " + ".join(f"({left}16)(a >> {2 * n}) * ({right}8)(b >> {shift + n})" for n in (0, 8))
                _define(f"dp2a.{half}.{left}32.{right}32", "u32", ["u32"] * 3, f"c + {products}")


def _bits():
    for name, sign in {"and": "&", "or": "|", "xor": "^"}.items():
        _family(name, [*_BITS, "pred"], f"a {sign} b")
    _family("not", _BITS, "~a")
    _family("not", ["pred"], "!a")
    _family("shl", _BITS, "b < BITS ? a << b : 0", b="u32")
    _family("shr", [*_BITS, *_UNSIGNED], "b < BITS ? a >> b : 0", b="u32")
    _family("shr", _SIGNED, "a >> (b < BITS ? b : BITS - 1)", b="u32")
    for mode, count in {"wrap": "(c & 31)", "clamp": "(c < 32 ? c : 32)"}.items():
        _family(f"shf.l.{mode}", ["b32"], f"((u64)b << 32 | a) << {count} >> 32")
        _family(f"shf.r.{mode}", ["b32"], f"((u64)b << 32 | a) >> {count}")
    _family("popc", _BITS[1:], "__builtin_popcountll(a)", "u32")
    _family("clz", _BITS[1:], "a ? __builtin_clzll(a) - (64 - BITS) : BITS", "u32")
    _family("bfind", _UNSIGNED[1:], "a ? 63 - __builtin_clzll(a) : -1", "u32")
    _family("bfind.shiftamt", _UNSIGNED[1:], "a ? __builtin_clzll(a) - (64 - BITS) : -1", "u32")
    _family("brev", _BITS[1:], "reverse_bits(a, BITS)")
    _family("bfe", _UNSIGNED[1:], "unsigned_field(a, b, c)", b="u8", c="u8")
    _family("bfe", _SIGNED[1:], "signed_field(a, b, c)", b="u8", c="u8")
    _family("bfi", _BITS[1:], "insert_field(a, b, c, d)", c="u8", d="u8")
    _family("prmt", ["b32"], "permute_bytes(a, b, c)")
    _family("lop3", ["b32"], "look_up_bits(a, b, c, d)")


def _float_arithmetic():
    for name, sign in {"add": "+", "sub": "-", "mul": "*"}.items():
        _family(name, _FLOATS, f"a {sign} b")
    _family("fma", ["f32", "f64"], "fma(a, b, c)")
    _family("fma", ["f16"], "fma((f64)a, b, c)")
    _family("neg", _FLOATS, "-a")
    _family("abs", _FLOATS, "fabs(a)")
    for name, is_first in {"min": "a < b || (a == b && signbit(a))", "max": "a > b || (a == b && !signbit(a))"}.items():
        _family(name, _FLOATS, f"b != b || {is_first} ? a : b")
        _family(f"{name}.NaN", _FLOATS[:3], f"a != a || {is_first} ? a : b")
    for name, expression in {"div": "a / b", "rcp": "1 / a", "sqrt": "sqrt(a)", "rsqrt": "1 / sqrt(a)"}.items():
        _family(name, ["f32", "f64"], expression)
    _family("copysign", ["f32", "f64"], "a >> (BITS - 1) << (BITS - 1) | b << 1 >> 1", is_signless=True)
    for name, function in {"ex2": "exp2", "tanh": "tanh"}.items():
        _family(name, ["f16", "f32"], f"{function}(a)")
    for name, function in {"lg2": "log2", "sin": "sin", "cos": "cos"}.items():
        _family(name, ["f32"], f"{function}(a)")


def _comparisons():
    for name, sign in _ORDERS.items():
        is_equality = name in ("eq", "ne")
        _family(f"setp.{name}", [*_INTEGERS, *_BITS * is_equality], f"a {sign} b", "pred", is_signless=is_equality)
        _family(f"setp.{name}", _FLOATS, "a < b || a > b" if name == "ne" else f"a {sign} b", "pred")
        _family(f"setp.{name}u", _FLOATS, f"a != a || b != b || a {sign} b", "pred")
    for name, order in {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}.items():
        _family(f"setp.{name}", _UNSIGNED, f"a {_ORDERS[order]} b", "pred")
    _family("setp.nan", _FLOATS, "a != a || b != b", "pred")
    _family("setp.num", _FLOATS, "a == a && b == b", "pred")
    for name, function in {"finite": "isfinite", "infinite": "isinf", "notanumber": "isnan"}.items():
        _family(f"testp.{name}", ["f32", "f64"], f"{function}(a) != 0", "pred")
    _family("selp", [*_INTEGERS, *_BITS, "f32", "f64"], "c ? a : b", is_signless=True, c="pred")
    _family("mov", [*_INTEGERS, *_BITS, "f32", "f64"], "a", is_signless=True)
    _family("mov", ["pred"], "a")


def _conversions():
    integers = ["s8", "u8", *_INTEGERS]
    for source in integers:
        for result in integers:
            # What is cut to a narrower type does not depend on its sign.
            read = f"u{max(32, bits_of(source))}" if bits_of(result) <= bits_of(source) else source
            _define(f"cvt.{result}.{source}", result, [read], "a")
        for result in ("f16", "f32", "f64"):
            _define(f"cvt.{result}.{source}", result, [source], "a")
    for source in _FLOATS:
        for result in _FLOATS:
            if (result, source) != ("bf16", "f64"):
                _define(f"cvt.{result}.{source}", result, [source], "a")
        for result in integers if source != "bf16" else ():
            bits = bits_of(result)
            low, high = (-(1 << bits - 1), (1 << bits - 1) - 1) if result[0] == "s" else (0, (1 << bits) - 1)
            of_nan = 1 << bits - 1 if source == "f64" or bits == 64 else 0
            clamped = f"a <= {low}.0 ? ({result}){low}ull : a >= {high}.0 ? ({result}){high}ull : ({result})a"
            _define(f"cvt.{result}.{source}", result, [source], f"a != a ? ({result}){of_nan}ull : {clamped}")


def _parts_of_instructions():
    """What the translator builds modifiers, vectors and atomic operations from. PTX has no such opcodes."""
    for name, function in {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}.items():
        _family(f"_{name}", _FLOATS, f"{function}(a)")
    for type_, least in {"f16": "0x1p-14f", "bf16": "0x1p-126f", "f32": "0x1p-126f", "f64": "0x1p-1022"}.items():
        _family("_ftz", [type_], f"fabs(a) < {least} ? a * 0 : a")
    _family("_sat", _FLOATS, "a > 1 ? 1 : a > 0 ? a : 0")
    _family("_relu", _FLOATS[:2], "a < 0 ? 0 : a")
    _family("_join", ["b32"], "a | b << 16", a="u16", b="u16")
    _family("_join", ["b64"], "a | (u64)b << 32", a="u32", b="u32")
    _family("_exch", _BITS[1:], "0 * a + b")
    _family("_cas", _BITS, "a == b ? c : a")
    _family("_inc", ["u32"], "a >= b ? 0 : a + 1")
    _family("_dec", ["u32"], "a == 0 || a > b ? b : a - 1")


for _group in (_integer_arithmetic, _bits, _float_arithmetic, _comparisons, _conversions, _parts_of_instructions):
    _group()


def print_operations():
    """The C of each operation, and the table of them that the machine indexes."""

    def cell(type_):
        return "u64" if bits_of(type_) == 64 else "u32"

    lines = ['#include "lanes.h"']
    for number, result, sources, expression in _DISTINCT.values():
        named = [*enumerate(zip("abcd", sources, strict=False), 1)]
        places = "".join(f"SOURCE({cell(type_)}, {name}, {place}) " for place, (name, type_) in named)
        values = "".join(f"__auto_type {name} = as_{type_}({name}_lanes[lane]); " for _, (name, type_) in named)
        store = f"(({cell(result)} *)result)[lane] = of_{result}({expression});"
        lines.append(f"OPERATION(operation{number}) {{ {places}EVERY_LANE {{ {values}{store} }} }}")
    table = ", ".join(f"operation{number}" for number in range(len(_DISTINCT)))
    return "\n".join([*lines, f"Operation *const operations[] = {{{table}}};\n"])

"""Each instruction of PTX as the machine's. An opcode that fits no pattern here in full is refused."""

import re
from functools import cache

from .builder import Register, literal, operation_of
from .parser import RefusedError, bits_of, elements_of
from .program import FACTORS, ROUNDINGS, SHUFFLES, VOTES, WINDOW_SHIFT, Kind, Space

_SPACES = {
    None: Space.GENERIC,
    "global": Space.GLOBAL,
    "const": Space.GLOBAL,
    "shared": Space.SHARED,
    "local": Space.LOCAL,
    "param": Space.PARAMETER,
}
_SPACE = r"(?:\.(?P<space>global|const|shared|local|param)(?:::cta)?)?"
# Threads run one after another on one memory, so neither caches nor orders of memory change a result.
_ORDER = r"(?:\.(?:weak|volatile|relaxed|acquire|release|acq_rel|cta|gpu|sys))*"
_HINTS = r"(?:\.(?:nc|ca|cg|cs|lu|cv|wb|wt|L1::\w+|L2::\d+B|L2::evict_\w+))*"
_VECTOR = r"(?:\.v[24])?\.(?P<type_>[bsu](?:8|16|32|64)|f32|f64)"
_WHOLE = ("rni", "rzi", "rmi", "rpi")
_FLOAT_MODIFIERS = {*ROUNDINGS, *_WHOLE, "approx", "full", "ftz", "sat", "relu"}
_FLOATS = ("f16", "bf16", "f32", "f64")
_RULES = []


def translate_instruction(builder, opcode, operands):
    rule, fields = _rule_for(opcode)
    rule(builder, *operands, **fields)


@cache
def _rule_for(opcode):
    for pattern, rule in _RULES:
        if match := re.fullmatch(pattern, opcode):
            return rule, match.groupdict()
    return _lanewise, {"opcode": opcode}


def _rule(pattern):
    """The function gets the operands, and by name the pattern's groups."""
    return lambda rule: _RULES.append((pattern, rule)) or rule


# Arithmetic


@cache
def _split_modifiers(opcode):
    parts = opcode.split(".")
    return ".".join(part for part in parts if part not in _FLOAT_MODIFIERS), _FLOAT_MODIFIERS.intersection(parts)


def _lanewise(builder, result, *operands, opcode):
    bare, modifiers = _split_modifiers(opcode)
    if modifiers <= {"rn", "approx", "full"}:
        return builder.compute(bare, *operands, into=result)
    operation = operation_of(bare)
    rounding = max(ROUNDINGS.index(each) if each in modifiers else 0 for each in ROUNDINGS)
    if rounding and operation.result == "bf16":
        raise RefusedError("unknown rounding")
    # A conversion flushes only its float32 side.
    flushed = () if "ftz" not in modifiers else ["f32"] if bare.startswith("cvt") else _FLOATS
    operands = [
        builder.compute(f"_ftz.{type_}", each) if type_ in flushed else each
        for each, type_ in zip(operands, operation.sources, strict=True)
    ]
    for whole in modifiers.intersection(_WHOLE):
        operands = [builder.compute(f"_{whole}.{operation.sources[0]}", *operands)]
    finishes = ["ftz"] * (operation.result in flushed) + sorted(modifiers & {"sat", "relu"})
    value = builder.compute(bare, *operands, into=None if finishes else result, rounding=rounding)
    for finish in finishes:
        value = builder.compute(f"_{finish}.{operation.result}", value, into=result if finish == finishes[-1] else None)
    return value


@_rule(r"(?P<stem>cvt(?:\.\w+)*\.b?f16)x2\.f32")
def _convert_pair(builder, result, high, low, stem):
    halves = [_lanewise(builder, None, each, opcode=f"{stem}.f32") for each in (low, high)]
    builder.compute("_join.b32", *halves, into=result)


@_rule(r"(?P<stem>(?:add|sub|mul|fma|neg|abs|min|max|ex2|tanh)(?:\.\w+)*\.b?f16)x2")
def _on_pairs(builder, result, *operands, stem):
    highs = [builder.compute("shr.b32", each, 16) for each in operands]
    halves = [_lanewise(builder, None, *each, opcode=stem) for each in (operands, highs)]
    builder.compute("_join.b32", *halves, into=result)


@_rule(r"(?P<stem>setp\.\w+)\.(?P<logic>and|or|xor)(?P<rest>\..*)")
def _compare_and_combine(builder, result, left, right, other, stem, logic, rest):
    builder.compute(f"{logic}.pred", _lanewise(builder, None, left, right, opcode=stem + rest), other, into=result)


@_rule(r"mov\.(?P<type_>b32|b64)")
def _move(builder, result, value, type_):
    if len(parts := elements_of(result)) > 1:
        bits = bits_of(type_) // len(parts)
        for number, part in enumerate(parts):
            shifted = builder.compute(f"shr.{type_}", value, number * bits) if number else value
            builder.compute(f"cvt.u{bits}.u{bits_of(type_)}", shifted, into=part)
    elif len(parts := elements_of(value)) > 1:
        if (len(parts), type_) == (4, "b64"):
            parts = [builder.compute("_join.b32", *pair) for pair in (parts[:2], parts[2:])]
        builder.compute(f"_join.{type_}", *parts, into=result)
    else:
        builder.compute(f"mov.{type_}", *parts, into=elements_of(result)[0])


# Memory


@_rule(rf"ldu?{_ORDER}{_SPACE}{_HINTS}{_VECTOR}")
def _load(builder, results, address, space, type_):
    results, place = elements_of(results), builder.address(address, _SPACES[space])
    builder.emit(Kind.LOAD, results, type_, size=bits_of(type_) // 8, count=len(results), mode=type_[0] == "s", **place)


@_rule(rf"st{_ORDER}{_SPACE}{_HINTS}{_VECTOR}")
def _store(builder, address, values, space, type_):
    sources, place = (
        [builder.source(each, type_) for each in elements_of(values)],
        builder.address(address, _SPACES[space]),
    )
    builder.emit(Kind.STORE, sources=sources, size=bits_of(type_) // 8, count=len(sources), **place)


@_rule(rf"(?P<form>atom|red){_ORDER}{_SPACE}{_ORDER}\.(?P<name>[a-z]+){_ORDER}\.(?P<type_>[bsuf](?:32|64))")
def _atomic(builder, *operands, form, space, name, type_):
    result, address, *values = operands if form == "atom" else ("_", *operands)
    operation = operation_of(f"_{name}.{type_}" if name in ("exch", "cas", "inc", "dec") else f"{name}.{type_}")
    new, old = Register(bits_of(type_) == 64), Register(bits_of(type_) == 64)
    sources, place = [builder.source(each, type_) for each in values], builder.address(address, _SPACES[space])
    builder.emit(
        Kind.ATOMIC, [new, old], type_, sources, variant=operation.number, size=bits_of(type_) // 8, count=1, **place
    )
    builder.compute(f"mov.{type_}", old, into=result)


@_rule(r"cvta(?P<is_from_generic>\.to)?\.(?P<space>global|const|shared|local)\.u64")
def _convert_address(builder, result, address, is_from_generic, space):
    window = 0 if _SPACES[space] == Space.GLOBAL else _SPACES[space] << WINDOW_SHIFT
    builder.compute("sub.u64" if is_from_generic else "add.u64", address, window, into=result)


@_rule(r"cp\.async\.(?P<level>ca|cg)\.shared(?:::cta)?\.global(?:\.L2::\d+B)?")
def _copy(builder, to, source, size, valid=None, *, level):
    if literal(size) not in ((4, 8, 16) if level == "ca" else (16,)):
        raise RefusedError("unknown size of copy")
    if valid and literal(valid) is None and builder.find(valid).is_predicate:
        valid = builder.compute("selp.u32", 0, size, valid)  # This is the form with ignore-src.
    start = builder.address(source, Space.GLOBAL)
    if not start["is_address_wide"]:
        raise RefusedError("a global address has 64 bits")
    sources = [start["address"], builder.source(valid or size, "u32")]
    place = builder.address(to, Space.SHARED)
    builder.emit(Kind.COPY, sources=sources, variant=start["offset"], size=literal(size), count=1, **place)


@_rule(r"cp\.async\.commit_group")
def _commit_copies(builder):
    builder.emit(Kind.COMMIT_COPIES)


@_rule(r"cp\.async\.wait_group")
def _await_copies(builder, groups_left):
    builder.emit(Kind.AWAIT_COPIES, count=int(groups_left, 0))


@_rule(r"cp\.async\.wait_all")
def _await_all_copies(builder):
    _commit_copies(builder)
    _await_copies(builder, "0")


@_rule(r"prefetch(\.global)?\.L[12](::evict_\w+)?|membar\.(cta|gl|sys)|fence(\.sc|\.acq_rel)?\.(cta|gpu|sys)")
@_rule(r"griddepcontrol\.launch_dependents")
def _nothing(builder, *operands):
    pass


# Synchronisation


@_rule(r"griddepcontrol\.wait")
def _await_grid(builder):
    builder.emit(Kind.AWAIT_GRID)


@_rule("trap")
def _trap(builder):
    builder.emit(Kind.TRAP)


@_rule(r"bar(\.cta)?\.sync|barrier(\.cta)?\.sync(\.aligned)?")
def _barrier(builder, *operands):
    if operands != ("0",):
        raise RefusedError("only barrier 0, of the whole block, is known")
    builder.emit(Kind.BARRIER)


@_rule(r"bar\.warp\.sync")
def _warp_barrier(builder, members):
    builder.emit(Kind.WARP_BARRIER, address=builder.source(members, "b32"))


# The warp


@_rule(r"activemask\.b32")
def _active_mask(builder, result):
    builder.emit(Kind.ACTIVE_MASK, [result])


@_rule(rf"shfl\.sync\.(?P<mode>{'|'.join(SHUFFLES)})\.b32")
def _shuffle(builder, results, value, lane, bounds, members, mode):
    *sources, members = (builder.source(each, "b32") for each in (value, lane, bounds, members))
    builder.emit(
        Kind.SHUFFLE, [*results.split("|"), "_"][:2], "b32", sources, mode=SHUFFLES.index(mode), address=members
    )


@_rule(rf"vote\.sync\.(?P<mode>{'|'.join(VOTES)})\.(?:pred|b32)")
def _vote(builder, result, predicate, members, mode):
    sources, members = [builder.source(predicate, "pred")], builder.source(members, "b32")
    builder.emit(Kind.VOTE, [result], "b32", sources, mode=VOTES.index(mode), address=members)


@_rule(r"ldmatrix\.sync\.aligned(?:\.m8n8|\.x[124]|(?P<trans>\.trans))+(?:\.(?P<space>shared)(?:::cta)?)?\.b16")
def _load_matrix(builder, results, address, trans, space):
    results, place = elements_of(results), builder.address(address, _SPACES[space])
    builder.emit(Kind.LOAD_MATRIX, results, count=len(results), mode=bool(trans), **place)


@_rule(r"mma\.sync\.aligned\.m(?P<m>16)n8k(?P<k>8|16)\.row\.col\.f32\.(?P<left>b?f16)\.(?P<right>(?P=left))\.f32")
@_rule(
    r"mma\.sync\.aligned\.m(?P<m>8(?=n8k16)|16)n8k(?P<k>16|32)\.row\.col(?P<saturates>\.satfinite)?"
    r"\.s32\.(?P<left>[su]8)\.(?P<right>[su]8)\.s32(?P<then_saturates>\.satfinite)?"
)
def _multiply_matrices(builder, results, *operands, m, k, left, right, saturates=None, then_saturates=None):
    sources = [builder.source(each, "b32") for operand in operands for each in elements_of(operand)]
    factors = FACTORS.index(left) * len(FACTORS) + FACTORS.index(right)
    fields = {"size": int(m), "count": int(k), "variant": factors, "mode": bool(saturates or then_saturates)}
    builder.emit(Kind.MULTIPLY_MATRICES, elements_of(results), "b32", sources, **fields)

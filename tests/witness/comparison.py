"""Where two clients, running one program, call the same aclnn operator differently."""

import re
from collections import Counter, defaultdict

# Each client brings operands into shape with these as it sees fit.
PREPARATION = re.compile(r"aclnn(Cast|Inplace(Copy|Zero|One|FillScalar))")

# Larger operators are built from these. Where two clients build one differently, their calls have
# nothing to do with each other, so these are compared only where both take the same steps.
BUILDING_BLOCKS = re.compile(
    r"aclnn(Inplace)?((Add|Sub|Mul|Div|FloorDivide)s?|(Eq|Ne|Lt|Le|Gt|Ge)(Scalar|Tensor)|Pow\w+"
    r"|Logical\w+|Abs|Neg|Exp2?|Log|Sqrt|Reciprocal|Maximum|Minimum|Clamp\w*|SWhere|MaskedFill\w+"
    r"|Cat|Stack|ReduceSum|Mean|Amax|Amin|All|Any|Mm|Matmul|BatchMatMul|Arange|Gather|Index\w*"
    r"|Addmm|Bitwise\w+|Complex|Cumsum|Flip|ScatterAdd|Sort|Tril|Triu|Cast|Copy|Zero|One|FillScalar)"
)


def aspects(argument):
    """What must agree in a traced argument. Strides, offsets and storage are each client's own."""
    if isinstance(argument, dict) and "shape" in argument:
        return {aspect: argument[aspect] for aspect in ("dtype", "format", "shape")}
    if isinstance(argument, dict):
        return {"value": argument["value"]}
    if isinstance(argument, list) and any(isinstance(member, dict) for member in argument):
        members = [aspects(member) for member in argument if member]
        return {aspect: [member[aspect] for member in members] for aspect in members[0]}
    return {"value": argument}


def differences_in(theirs, ours):
    for position, (a, b) in enumerate(zip(theirs, ours, strict=True)):
        if (a is None) != (b is None):
            yield position, "presence", a, b
            continue
        a, b = aspects(a), aspects(b)
        yield from ((position, name, a[name], b.get(name)) for name in a if a[name] != b.get(name))


def by_operator(launches):
    calls = defaultdict(list)
    for name, arguments in launches:
        calls[name].append(arguments)
    return calls


def steps(launches):
    return Counter(name for name, _ in launches if not PREPARATION.fullmatch(name))


def paired_calls(theirs, ours):
    """For each operator that both call equally often, how our calls differ from their closest."""
    same_steps = steps(theirs) == steps(ours)
    their_calls = by_operator(theirs)
    for name, calls in by_operator(ours).items():
        others = their_calls[name]
        if len(calls) != len(others) or (BUILDING_BLOCKS.fullmatch(name) and not same_steps):
            continue
        for call in calls:
            yield name, min((list(differences_in(other, call)) for other in others), key=len)

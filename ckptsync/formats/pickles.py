"""An unpickler that imports nothing and calls nothing: whatever is not plain data becomes a `StandIn`.

`pickle.Unpickler` with its own `find_class` would not do. One damaged byte can make it allocate gigabytes for its
memo, and it hashes whatever keys the file builds.
"""

import io
import pickletools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ckptsync.formats.file import READ_LIMIT, File, Torn, Unsupported

OPCODE_LIMIT = 8_000_000

_LITERALS = {"INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"}
_LITERALS |= {"STRING", "BINSTRING", "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"}
_LITERALS |= {"BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"}
_SUBCLASS_MAKER = "torch._tensor._rebuild_from_type"
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


class Garbled(Torn):
    """The bytes are no pickle, as opposed to one that stops early."""


@dataclass(eq=False, repr=False, slots=True)
class StandIn:
    """A global, or what calling it with `args` would have made."""

    name: str
    args: tuple[Any, ...] = ()
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)
    """What was set in it or appended to it, if it is a kind of dict or list."""


class Pickle(NamedTuple):
    value: Any
    references: list[StandIn]
    """The persistent ids, by which torch names storages."""
    end: int


def load(file: File, start: int, end: int) -> Pickle:
    """The first pickle in this part of the file."""
    length = min(end - start, READ_LIMIT)
    stream = io.BytesIO(file.read(start, length, "its pickle"))
    machine = _Machine()
    try:
        value = machine.run(stream)
    except UnicodeError as error:
        # `pickletools` takes the name of a class to be ASCII, which it need not be.
        raise Unsupported from error
    except (ValueError, LookupError, TypeError, OverflowError) as error:
        if stream.tell() < length:
            raise Garbled("has a damaged pickle") from error
        if length < end - start:
            raise Unsupported from error
        raise Torn("ends in the middle of a pickle") from error
    return Pickle(value, machine.references, start + stream.tell())


class _Machine:
    def __init__(self) -> None:
        self.references: list[StandIn] = []
        self._stack: list[Any] = []
        self._marks: list[int] = []

    def run(self, stream: io.BytesIO) -> Any:
        stack = self._stack
        memo: dict[int, Any] = {}
        arg: Any
        for count, (opcode, arg, _) in enumerate(pickletools.genops(stream)):
            name = opcode.name
            if count > OPCODE_LIMIT:
                raise Unsupported
            if name in _LITERALS:
                stack.append(arg)
            elif name in ("BINGET", "LONG_BINGET", "GET"):
                stack.append(memo[arg])
            elif name in ("MEMOIZE", "BINPUT", "LONG_BINPUT", "PUT"):
                memo[len(memo) if arg is None else arg] = stack[-1]
            elif name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            else:
                self._step(name, arg)
        return stack.pop()

    def _step(self, name: str, arg: Any) -> None:
        push, pop = self._stack.append, self._stack.pop
        match name:
            case "MARK":
                self._marks.append(len(self._stack))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                push(tuple(self._take(int(name[-1]))))
            case "TUPLE":
                push(tuple(self._marked()))
            case "REDUCE" | "NEWOBJ":
                push(_call(*self._take(2)))
            case "EMPTY_DICT":
                push({})
            case "SETITEMS":
                self._set(self._marked())
            case "SETITEM":
                self._set(self._take(2))
            case "BUILD":
                state = pop()
                if isinstance(self._stack[-1], StandIn):
                    self._stack[-1].state = state
            case "BINPERSID":
                self.references.append(StandIn("reference", (pop(),)))
                push(self.references[-1])
            case "EMPTY_LIST" | "EMPTY_SET":
                push([])
            case "APPEND":
                self._extend([pop()])
            case "APPENDS" | "ADDITEMS":
                self._extend(self._marked())
            case "LIST" | "FROZENSET":
                push(self._marked())
            case "DICT":
                pairs = self._marked()
                push({})
                self._set(pairs)
            case "GLOBAL":
                push(StandIn(arg.replace(" ", ".")))
            case "STACK_GLOBAL":
                push(StandIn(".".join(part[:200] for part in self._take(2))))
            case "NEWOBJ_EX":
                push(_call(*self._take(3)[:2]))
            case "POP":
                pop()
            case "POP_MARK":
                self._marked()
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                # The rest serve Python 2's classes, the extension registry and buffers that are sent separately.
                raise Unsupported

    def _take(self, count: int) -> list[Any]:
        return [self._stack.pop() for _ in range(count)][::-1]

    def _marked(self) -> list[Any]:
        mark = self._marks.pop()
        taken, self._stack[mark:] = self._stack[mark:], []
        return taken

    def _set(self, pairs: list[Any]) -> None:
        target = self._stack[-1]
        items = target.items if isinstance(target, StandIn) else target
        for key, value in zip(pairs[::2], pairs[1::2], strict=True):
            # Hashing a nested tuple can take exponential time or overflow the C stack.
            simple = isinstance(key, str | StandIn) or (isinstance(key, int) and key.bit_length() < 60)
            items[key if simple else StandIn("key", (key,))] = value

    def _extend(self, values: list[Any]) -> None:
        target = self._stack[-1]
        if isinstance(target, StandIn):
            target.items.update(enumerate(values, len(target.items)))
        else:
            list.extend(target, values)


def _call(function: Any, args: Any) -> Any:
    if not isinstance(function, StandIn) or not isinstance(args, tuple):
        raise TypeError
    if function.name == "collections.OrderedDict" and not args:
        return {}
    match args:
        # A tensor that is of a subclass or has attributes comes with its maker and that maker's arguments apart.
        case (StandIn(name=maker), _, tuple(inner), state) if function.name.startswith(_SUBCLASS_MAKER):
            return StandIn(function.name, (StandIn(maker, inner),), state)
    return StandIn(function.name, args)

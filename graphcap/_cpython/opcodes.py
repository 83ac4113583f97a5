"""The one table of opcodes. It sorts them into families, and says what each family does with its operands.

The tracer has a handler of the same name for each family. An opcode that is in no family rules out a replay.
"""

import enum
from dataclasses import dataclass


class Looks(enum.Enum):
    """This says how far C code may look into the operands of an instruction."""

    AT_OPERANDS = enum.auto()
    """It looks at the operands themselves, and not at the objects that they hold."""
    AT_CONTENTS = enum.auto()
    """It may look at all that the operands hold, as a comparison of two lists does."""
    AS_CALLEE = enum.auto()
    """The instruction is a call, so the callee decides."""
    ANYWHERE = enum.auto()
    """Nothing is known about it."""


@dataclass(frozen=True, slots=True, eq=False)
class Family:
    name: str
    opcodes: str
    operands: int = 0
    """C code looks at so many slots from the top of the stack. The decoder adds those that the argument asks for."""
    looks: Looks = Looks.AT_OPERANDS
    receiver: int | None = None
    """Python calls a special method of the operand at this depth. None means the deepest that it looks at."""
    replaces: bool = False
    """Its result takes the place of those operands, and is what a Python function that it calls has returned."""
    reads: bool = False
    """It may read a place or a container, so a rerun may have to be handed the old value."""
    passes_on: bool = False
    """No C code looks at what a Python function returns to it."""


INERT = Family(
    "inert",
    """NOP RESUME CACHE POP_TOP PUSH_NULL COPY SWAP LOAD_CONST LOAD_FAST LOAD_FAST_CHECK LOAD_FAST_AND_CLEAR STORE_FAST
    DELETE_FAST LOAD_FAST_LOAD_FAST STORE_FAST_LOAD_FAST STORE_FAST_STORE_FAST LOAD_CLOSURE MAKE_CELL COPY_FREE_VARS
    RETURN_VALUE RETURN_CONST RETURN_GENERATOR YIELD_VALUE SEND END_SEND END_FOR CLEANUP_THROW PRECALL KW_NAMES
    JUMP_FORWARD JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT POP_JUMP_IF_NONE POP_JUMP_IF_NOT_NONE
    POP_JUMP_FORWARD_IF_NONE POP_JUMP_FORWARD_IF_NOT_NONE POP_JUMP_BACKWARD_IF_NONE POP_JUMP_BACKWARD_IF_NOT_NONE
    BUILD_TUPLE BUILD_LIST BUILD_CONST_KEY_MAP BUILD_SLICE LIST_APPEND LIST_TO_TUPLE
    SET_FUNCTION_ATTRIBUTE PUSH_EXC_INFO POP_EXCEPT RERAISE WITH_EXCEPT_START
    LOAD_ASSERTION_ERROR MATCH_MAPPING MATCH_SEQUENCE LOAD_BUILD_CLASS STORE_NAME SETUP_ANNOTATIONS LOAD_LOCALS""",
    passes_on=True,
)
"""These only move references within the frame, so they need no handler."""

UNKNOWN = Family("unknown", "", 1, Looks.ANYWHERE)

FAMILIES = (
    INERT,
    UNKNOWN,
    Family("load_attribute", "LOAD_ATTR LOAD_METHOD IMPORT_FROM", 1, replaces=True, reads=True, passes_on=True),
    Family("store_attribute", "STORE_ATTR", 1, passes_on=True),
    Family("delete_attribute", "DELETE_ATTR", 1, Looks.ANYWHERE),
    Family("load_super", "LOAD_SUPER_ATTR"),
    Family("load_special", "LOAD_SPECIAL", 1),
    Family("load_global", "LOAD_GLOBAL LOAD_NAME", reads=True),
    Family("store_global", "STORE_GLOBAL", passes_on=True),
    Family("delete_global", "DELETE_GLOBAL"),
    Family("load_cell", "LOAD_DEREF LOAD_CLASSDEREF LOAD_FROM_DICT_OR_DEREF", reads=True),
    Family("store_cell", "STORE_DEREF", passes_on=True),
    Family("delete_cell", "DELETE_DEREF"),
    Family("load_item", "BINARY_SUBSCR", 2, replaces=True, reads=True, passes_on=True),
    Family("store_item", "STORE_SUBSCR", 3, receiver=1, passes_on=True),
    Family("delete_item", "DELETE_SUBSCR", 2),
    Family("load_slice", "BINARY_SLICE", 3, passes_on=True),
    Family("store_slice", "STORE_SLICE", 4, Looks.ANYWHERE, receiver=2, passes_on=True),
    Family("binary", "BINARY_OP", 2, Looks.AT_CONTENTS, passes_on=True),
    Family("compare", "COMPARE_OP MATCH_KEYS FORMAT_WITH_SPEC", 2, Looks.AT_CONTENTS, passes_on=True),
    Family("contains", "CONTAINS_OP", 2, Looks.AT_CONTENTS, receiver=0, reads=True),
    Family("identical", "IS_OP"),
    Family(
        "truth",
        """TO_BOOL UNARY_NOT POP_JUMP_IF_TRUE POP_JUMP_IF_FALSE POP_JUMP_FORWARD_IF_TRUE POP_JUMP_FORWARD_IF_FALSE
        POP_JUMP_BACKWARD_IF_TRUE POP_JUMP_BACKWARD_IF_FALSE JUMP_IF_TRUE_OR_POP JUMP_IF_FALSE_OR_POP""",
        1,
        reads=True,
    ),
    Family(
        "use",
        "GET_LEN UNARY_POSITIVE UNARY_NEGATIVE UNARY_INVERT CALL_INTRINSIC_1",
        1,
        Looks.AT_CONTENTS,
        passes_on=True,
    ),
    Family("get_iterator", "GET_ITER", 1, replaces=True, reads=True, passes_on=True),
    Family("advance", "FOR_ITER", 1, passes_on=True),
    Family(
        "iterate", "GET_YIELD_FROM_ITER UNPACK_SEQUENCE UNPACK_EX LIST_EXTEND DICT_MERGE", 1, reads=True, passes_on=True
    ),
    Family("merge", "SET_UPDATE DICT_UPDATE", 1),
    Family("hash_keys", "BUILD_SET BUILD_MAP SET_ADD MAP_ADD CHECK_EXC_MATCH"),
    Family("format", "FORMAT_VALUE FORMAT_SIMPLE CONVERT_VALUE", 1, Looks.AT_CONTENTS),
    Family("join", "BUILD_STRING"),
    Family("enter", "BEFORE_WITH", 1, Looks.ANYWHERE, passes_on=True),
    Family("match_class", "MATCH_CLASS", 1, Looks.ANYWHERE),
    Family("import_module", "IMPORT_NAME"),
    Family("make_function", "MAKE_FUNCTION"),
    Family("raise_error", "RAISE_VARARGS"),
    Family("call", "CALL CALL_KW", 2, Looks.AS_CALLEE, replaces=True, reads=True, passes_on=True),
    Family("call_unpacked", "CALL_FUNCTION_EX", 3, Looks.AS_CALLEE, replaces=True, passes_on=True),
)

FAMILY_OF = {opcode: family for family in FAMILIES for opcode in family.opcodes.split()}

SAME_AS = {
    "LOAD_FAST_BORROW": "LOAD_FAST",
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": "LOAD_FAST_LOAD_FAST",
    "LOAD_SMALL_INT": "LOAD_CONST",
    "LOAD_COMMON_CONSTANT": "LOAD_CONST",
    "NOT_TAKEN": "NOP",
    "POP_ITER": "POP_TOP",
}
"""These opcodes of Python 3.14 differ from older ones in nothing that matters here."""

LEAVES = {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"}
ALWAYS_JUMPS = {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}

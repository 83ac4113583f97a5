"""A lexical proof that a native snippet reaches no memory but that of its arguments.

C++ makes a pointer to something else in two ways: by naming it, or by converting a number, which takes a pointer
type. So every name must be known, and a pointer type may appear only in a cast of an argument's own address.
"""

import re
from collections.abc import Collection

_TYPE = (
    r"(?:void|bool|char|short|int|long|unsigned|signed|float|double|size_t|auto|const|constexpr|volatile|__shared__"
    r"|u?int(?:8|16|32|64)_t|(?:float|double|u?int)[234]"
    r"|wp::(?:u?int(?:8|16|32|64)|float(?:16|32|64)|half|vec[234][fdi]?|quat[fd]?|mat(?:22|33|44)[fd]?))"
)
_IS_TYPE = re.compile(_TYPE)
_IS_HARMLESS = re.compile(
    r"if|else|for|while|do|break|continue|return|switch|case|default|true|false|sizeof|static_cast"
    r"|threadIdx|blockIdx|blockDim|gridDim|warpSize|WP_TILE_(?:SYNC|THREAD_IDX|BLOCK_DIM)"
    r"|__sync(?:warp|threads(?:_and|_or|_count)?)|__threadfence(?:_block)?|__activemask"
    r"|__(?:shfl(?:_up|_down|_xor)?|ballot|any|all|match_any|reduce_(?:add|min|max|and|or|xor))_sync"
    r"|__(?:ffs|clz|popc|brev)(?:ll)?|__builtin_(?:ffs|clz|ctz|popcount)(?:ll)?"
    r"|__[fd](?:add|sub|mul|div|rcp|sqrt|rsqrt|maf?)_r[nzud]|__fdividef|__(?:float_as_u?int|u?int_as_float)"
    r"|(?:__builtin_)?(?:fabs|fmin|fmax|fma|r?sqrt|exp|log|pow|sin|cos|tan|floor|ceil|copysign|nextafter)f?"
    r"|(?:wp::)?(?:min|max|abs)|wp::(?:sqrt|clamp|dot|cross|length|tile_coord|address)"
    r"|make_(?:float|double|u?int)[234]|atomic(?:Add|Sub|Min|Max|And|Or|Xor|Exch|CAS)|__cvta_generic_to_shared"
)

_COMMENT = re.compile(r"//[^\n\\]*|/\*.*?\*/", re.DOTALL)
_DIRECTIVE = re.compile(r"^[ \t]*#[ \t]*(?:if|ifdef|ifndef|elif|else|endif|pragma[ \t]+unroll)\b[^\n\\]*", re.MULTILINE)
_TOKEN = re.compile(r"\.?\d[\w.]*|[A-Za-z_]\w*(?:::\w+)*|\S")
_MEMBERS = frozenset({"data", "grad", "ptr", "shape", "strides", "ndim", "x", "y", "z", "w", "c", "p", "q"})
_PUNCTUATION = frozenset("+-*/%&|^~!<>=?:;,.()[]{}")

# The address of an element. The address of a descriptor would let the snippet overwrite the pointer in it.
_ELEMENT_CAST = re.compile(
    rf"reinterpret_cast\s*<\s*(?:{_TYPE}\s*)+\*\s*>(?=\s*\(\s*(?:wp::address\s*\(|&\s*\w+(?:\.data(?:\.ptr)?)?\s*[\[(]))"
)
# PTX's asynchronous copy can only write shared memory, so its source is all that needs a proof.
_ASYNC_COPY = re.compile(
    r'asm\s+volatile\s*\(\s*"cp\.async\.c[ag]\.shared\.global \[%0\], \[%1\], \d+;(?:\\n)?"\s*::\s*'
    r'"r"\(\w+\)\s*,\s*"l"\((wp::address\([\w\s,]*\))\)\s*(?::\s*"memory"\s*)?\)'
)
_ASYNC_FENCE = re.compile(
    r'asm\s+volatile\s*\(\s*"cp\.async\.(?:commit_group|wait_all|wait_group \d+);(?:\\n)?"\s*(?::::\s*"memory"\s*)?\)'
)


def is_confined(snippet: str, parameters: Collection[str], fields: Collection[str] = ()) -> bool:
    """Return whether the snippet can reach only its parameters, its locals and the block's shared memory.

    ``fields`` names the members of the structs among the parameters.
    """
    text = _DIRECTIVE.sub(" ", _COMMENT.sub(" ", snippet))
    text = _ELEMENT_CAST.sub(" ", _ASYNC_FENCE.sub(" ", _ASYNC_COPY.sub(r"\1", text)))
    tokens = [";", *_TOKEN.findall(text), ";"]
    variables = set(parameters)
    for before, token, after in zip(tokens, tokens[1:], tokens[2:], strict=False):
        if token in _PUNCTUATION or token.lstrip(".")[:1].isdigit():
            continue
        if _IS_TYPE.fullmatch(token):
            if after in ("*", "&"):
                return False
        elif not token.isidentifier():
            if not _IS_HARMLESS.fullmatch(token):
                return False
        elif before == ".":
            if (token not in _MEMBERS and token not in fields) or (after == "(" and token != "data"):
                return False
        elif _IS_TYPE.fullmatch(before) and after != "(":
            variables.add(token)
        elif not (_IS_HARMLESS.fullmatch(token) or (token in variables and after != "(")):
            return False
    # A parenthesis hides the star from the rule above, as in the cast (float(*)[4]).
    return not re.search(rf"\b{_TYPE}\s*(?:\(\s*)+[*&]\s*[*&)]", text)

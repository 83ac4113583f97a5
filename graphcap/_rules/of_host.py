"""The rules for the standard library's calls that reach outside the step: the system, files, draws and warnings."""

import _thread
import datetime
import hashlib
import io
import pathlib
import random

from graphcap._guards import places
from graphcap._ir.causes import Code
from graphcap._rules.callables import Call, class_methods, classes, functions, has_args, methods, native, python
from graphcap._rules.rule import Rule

SYSTEM = "posix nt"
"""The native module under ``os`` has one of these names."""
IN_MEMORY = (io.BytesIO, io.StringIO)
FILES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.FileIO, *IN_MEMORY)
DIGESTS = tuple({type(hashlib.new(name, usedforsecurity=False)) for name in hashlib.algorithms_guaranteed})

_CLOCKS = """(time|perf_counter|monotonic|process_time|thread_time|clock_gettime)(_ns)? clock_getres strftime localtime
    gmtime ctime asctime mktime"""
_OF_THE_PROCESS = """get(p|pp|u|eu|g|eg|pg|s)id getpgrp getgroups getlogin getpriority getcwdb? times getloadavg uname
    sysconf urandom getrandom get_terminal_size isatty"""
_OF_PATHS = r"[lf]?stat f?statvfs access listdir readlink _get(full|final)pathname _getdiskusage _path_(is\w+|l?exists)"
_PATH_TESTS = "l?exists isfile isdir islink ismount realpath"
_PATH_TEXTS = "join split splitext basename dirname normpath"
_DRAWS = """random getrandbits uniform triangular randint randrange gauss normalvariate lognormvariate expovariate
    vonmisesvariate gammavariate betavariate paretovariate weibullvariate binomialvariate randbytes
    _randbelow_with_getrandbits getstate setstate seed""".split()
_HASHES = r"_hashlib _blake2 _md5 _sha\d+"


def is_file(cls: type) -> bool:
    """Return True if a class has the ``write`` method of one of Python's native files."""
    return any(places.lookup(cls, "write") is base.write for base in FILES if issubclass(cls, base))


def _is_of_a_plain_generator(call: Call) -> bool:
    return bool(call.args) and type(call.args[0]) is random.Random


def _has_plain_paths(call: Call) -> bool:
    """Return False for a path of the user's own class, whose methods the call would run."""
    paths = (type(arg) for arg in call.args if issubclass(type(arg), pathlib.PurePath))
    return all(cls.__module__.partition(".")[0] == "pathlib" for cls in paths)


_SYSTEM = [
    Rule(functions("time", _CLOCKS), "host"),
    Rule(functions("time", "sleep"), "refuse", device="unheard", cause=Code.SLEEPS),
    Rule(class_methods((datetime.datetime, datetime.date), "now utcnow today fromtimestamp"), "host"),
    Rule(classes((datetime.datetime, datetime.date, datetime.timedelta)), "host"),
    Rule(functions(SYSTEM, _OF_THE_PROCESS), "host"),
    Rule(functions(SYSTEM, _OF_PATHS), "host", when=_has_plain_paths),
    # These catch what the system call under them raises, which no statement may do.
    Rule(python("genericpath posixpath ntpath", _PATH_TESTS), "host", when=_has_plain_paths),
    Rule(python("posixpath ntpath", _PATH_TEXTS), "compute", when=_has_plain_paths),
    Rule(python("os", "makedirs"), "host", when=_has_plain_paths),
    Rule(
        python(r"pathlib(\..+)?", r"Path(Base)?\.(exists|is_file|is_dir|resolve|mkdir)"), "host", when=_has_plain_paths
    ),
    Rule(functions("resource", "getrusage getrlimit"), "host"),
    Rule(functions("_socket", "gethostname"), "host"),
    Rule(functions("gc", "disable enable isenabled"), "host"),
    Rule(native(r"nvtx(\..+)?"), "host"),
]

_DRAWING = [
    Rule(methods(random.Random, " ".join(_DRAWS)), "host", statement="method"),
    Rule(python("random", rf"Random\.({'|'.join(_DRAWS)})"), "host", statement="method", when=_is_of_a_plain_generator),
    Rule(python("random", r"Random\.(choices?|sample)"), "host", statement="pick", when=_is_of_a_plain_generator),
    Rule(python("random", r"Random\.shuffle"), "host", statement="shuffle", when=_is_of_a_plain_generator),
    Rule(classes(random.Random), "host"),
]

_OUTPUT = [
    Rule(methods(is_file, "write writelines flush tell isatty fileno"), "host", statement="file"),
    Rule(methods(IN_MEMORY, "getvalue read readline seek truncate"), "host", statement="method"),
    Rule(classes(IN_MEMORY), "host"),
    Rule(functions("builtins", "print"), "host", statement="print"),
    Rule(python("json", "dump"), "host", statement="json", when=has_args(2)),
    Rule(functions("_pickle", "dump"), "host", statement="pickle", when=has_args(2)),
    Rule(functions("_warnings", "warn"), "host", statement="warn"),
]

ROWS = [
    *_SYSTEM,
    *_DRAWING,
    *_OUTPUT,
    # A digest has state that only its own methods see, so all that is done with one must be a host call.
    Rule(functions(_HASHES, r"new (openssl_)?(md5|sha\w+)"), "host"),
    Rule(classes(DIGESTS), "host"),
    Rule(methods(DIGESTS, "update digest hexdigest copy"), "host", statement="method"),
    Rule(methods((_thread.RLock, _thread.LockType), "acquire release"), "host", statement="lock"),
    Rule(functions("builtins", "next"), "host", "next", variables="moves", statement="next", when=has_args(1)),
]

"""Everyday calls of the standard library and NumPy replay, and leave what plain calls leave."""

import base64
import collections
import copy
import dataclasses
import datetime
import enum
import fractions
import functools
import hashlib
import io
import json
import os
import pathlib
import pickle
import random
import re
import stat
import statistics
import string
import struct
import sys
import threading
import time
import unicodedata
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
from support import bump, repeat, twins, value, zeros

import graphcap
from graphcap._rules.callables import Callee
from graphcap._rules.table import TABLE

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.filterwarnings("ignore::graphcap.errors.GraphcapWarning")]

PAIR, DIGITS = struct.Struct("<if"), re.compile(r"(\d+)\.")


@dataclasses.dataclass
class Record:
    step: int
    losses: list


class Phase(enum.Enum):
    EVEN, ODD = 0, 1


def same(body, setup=dict, before=lambda s, number: None, *, replays=True):
    """Compare a stage with its body. ``s.n`` counts the calls, and ``setup()`` gives the attributes of ``s.own``.

    Call 8 takes a side exit after the body, so that all which the body does is also answered from a replay's log.
    """

    def make():
        own = SimpleNamespace(**setup())
        s = SimpleNamespace(x=zeros(2), rare=zeros(), n=0, config={"name": "run", "sizes": [1, 2]}, own=own)

        def step():
            bump(s.x, 0.5)
            s.n += 1
            result = body(s)
            if value(s.rare):
                bump(s.x)
            return result

        def call(step, number):
            s.rare.fill_(float(number in (8, 11, 17)))
            before(s, number)
            result = step()
            return result, [item.getvalue() for item in vars(own).values() if hasattr(item, "getvalue")]

        return step, call, (s.x, s.config)

    step = twins(make, 20, last=6, bodies=0 if replays else 6)
    assert replays or graphcap.stats(step).replays == 0
    return step


def cases(table):
    return pytest.mark.parametrize("body", table.values(), ids=table)


def record(s):
    return {"step": s.n, "loss": value(s.x), "all": s.x.numpy().tolist(), "config": s.config, "pair": (s.n, None)}


def edited(data):
    data["all"].append(data["step"])
    data["config"]["sizes"][0] += 1
    return data


@cases(
    {
        "dumps of constants": lambda s: json.dumps(s.config, indent=2, sort_keys=True, separators=(",", ":")),
        "dumps of a counter": lambda s: json.dumps({"step": s.n}),
        "dumps of results": lambda s: json.dumps(record(s)),
        "dumps with a default": lambda s: json.dumps([s.x.numpy()[0]], default=float),
        "dumps of a defaultdict": lambda s: json.dumps(collections.defaultdict(list, s.config) | {"n": 1}),
        "loads of a constant": lambda s: json.loads('{"a": [1, {"b": null}]}'),
        "loads of a counter": lambda s: json.loads(f'{{"a": [{s.n}, {{"b": {s.n}.5}}]}}'),
        "loads of results": lambda s: edited(json.loads(json.dumps(record(s)))),
        "pickle of constants": lambda s: pickle.loads(pickle.dumps(s.config)),
        "pickle of results": lambda s: pickle.dumps(record(s), protocol=4),
        "pickle of an array": lambda s: pickle.dumps({"x": s.x.numpy(), "first": s.x.numpy()[0]}),
        "pickle of equal strings": lambda s: pickle.dumps([str(int(value(s.x))), str(int(value(s.x))), "1"]),
        "pickle and back": lambda s: edited(pickle.loads(pickle.dumps(record(s)))),
        "copy": lambda s: (copy.copy(record(s)), copy.copy(s.n), copy.copy([s.n])),
        "deepcopy": lambda s: edited(copy.deepcopy(record(s))),
        "deepcopy of arrays": lambda s: copy.deepcopy([s.x.numpy(), s.x.numpy()[0]]),
        "asdict": lambda s: dataclasses.asdict(Record(s.n, [value(s.x)])),
        "replace": lambda s: dataclasses.replace(Record(0, []), step=s.n).step,
        "statistics": lambda s: (statistics.mean([s.n, value(s.x)]), statistics.stdev([*s.x.numpy().tolist(), 0])),
    }
)
def test_plain_data(body):
    same(body)


def test_a_line_of_json_with_a_tensors_item(device, torch):
    def body(s):
        loss = s.own.weights.mul_(0.5).add(1).square().sum()
        s.own.log.write(json.dumps({"step": s.n, "loss": loss.item()}) + "\n")

    same(body, lambda: {"log": io.StringIO(), "weights": torch.ones(4, device=device.alias)})


def test_older_data_that_changes_is_dumped_as_it_is_now():
    def before(s, number):
        s.config["sizes"][1] = number > 4

    same(lambda s: (json.dumps(s.config), pickle.dumps(s.config), copy.deepcopy(s.config)), before=before)


def test_a_pickle_shows_which_strings_are_one_object():
    def before(s, number):
        s.first, s.second = "name", "name" if number < 5 else s.own.equal

    same(lambda s: pickle.dumps([s.first, s.second]), lambda: {"equal": "".join(["na", "me"])}, before)


def test_a_copy_shows_which_lists_are_one_object():
    def before(s, number):
        s.first, s.second = s.own.one, s.own.other if number < 5 else s.own.one

    def body(s):
        first, second = copy.deepcopy([s.first, s.second])
        return first is second

    same(body, lambda: {"one": [1], "other": [1]}, before)


def test_loaded_data_may_change_its_form():
    same(lambda s: json.loads(('[{"a": 1}]', "[1, 2]", '{"a": [true]}')[min(s.n // 3, 2)]))


def test_text_that_cannot_be_loaded_raises():
    same(lambda s: json.loads(f"[{value(s.x)}" + "]" * (s.n != 6)))


class Counted:
    """It counts how often it has been pickled or unpickled."""

    uses = 0

    def __reduce__(self):
        return count_a_use, (count_a_use(),)


def count_a_use(*_):
    Counted.uses += 1


@pytest.mark.parametrize(
    "use",
    [
        lambda _: pickle.dumps([Counted()]),
        lambda _: json.dumps([Counted()], default=count_a_use),
        lambda pickled: pickle.loads(pickled),
        lambda pickled: pickle.loads(pickled + os.urandom(1)),
    ],
)
def test_the_python_of_other_data_runs_once_a_call(use):
    x, pickled = zeros(), pickle.dumps(Counted())
    Counted.uses = 0
    step = graphcap.captured(lambda: (bump(x), use(pickled)))
    repeat(step, 6)
    assert (Counted.uses, graphcap.stats(step).replays) == (6, 0)


@cases(
    {
        "tobytes": lambda s: s.x.numpy().tobytes()[1:] + b"end",
        "pack": lambda s: struct.unpack("<if", struct.pack("<if", s.n, value(s.x))),
        "a Struct": lambda s: (PAIR.pack(s.n, 1.0), PAIR.unpack(PAIR.pack(1, value(s.x)))),
        "one byte": lambda s: (bytes([s.n]), bytes([1]), s.n.to_bytes(1)),
        "sometimes empty": lambda s: bytes(s.n % 2),
        "urandom": lambda s: (len(os.urandom(4).hex()), int.from_bytes(os.urandom(4)) >= 0),
        "base64": lambda s: base64.b64decode(base64.b64encode(s.x.numpy().tobytes()).decode()),
        "zlib": lambda s: zlib.decompress(zlib.compress(f"{s.n}".encode())),
        "frombuffer": lambda s: np.frombuffer(s.x.numpy().tobytes(), np.float32).sum(),
        "a digest": lambda s: [make(s.x.numpy().tobytes()).hexdigest() for make in (hashlib.md5, hashlib.blake2b)],
        "a pattern": lambda s: (DIGITS.search(f"{value(s.x)}").group(1), re.sub("0", "o", f"{s.n}")),
        "unicodedata": lambda s: unicodedata.normalize("NFC", f"é{s.n}"),
        "a template": lambda s: (string.Template("$name").substitute(s.config), string.capwords("a b")),
        "an enum": lambda s: Phase(s.n % 2).name,
        "a fraction": lambda s: float(fractions.Fraction(1, 3) + 1),
        "a timedelta": lambda s: str(datetime.timedelta(seconds=s.n)),
    }
)
def test_bytes_and_text(body):
    same(body)


def into_a_new_buffer(s):
    buffer = io.BytesIO()
    buffer.write(struct.pack("i", s.n))
    buffer.seek(1)
    return buffer.read(2), buffer.getvalue()


@cases(
    {
        "a line of JSON": lambda s: s.own.text.write(json.dumps({"step": s.n, "loss": value(s.x)}) + "\n"),
        "json.dump": lambda s: json.dump(record(s), s.own.text),
        "pickle.dump": lambda s: pickle.dump(record(s), s.own.binary),
        "bytes": lambda s: (s.own.binary.write(s.x.numpy().tobytes()), s.own.binary.tell()),
        "an array": lambda s: s.own.binary.write(s.x.numpy()),
        "lines": lambda s: (s.own.text.writelines([f"{s.n}", "\n"]), s.own.text.isatty(), s.own.text.getvalue()),
        "a running digest": lambda s: (s.own.digest.update(s.x.numpy().tobytes()), s.own.digest.hexdigest()),
        "a new buffer": into_a_new_buffer,
    }
)
def test_writes(body):
    same(body, lambda: {"text": io.StringIO(), "binary": io.BytesIO(), "digest": hashlib.sha256()})


@pytest.mark.parametrize("buffering", [0, -1])
def test_binary_writes_to_a_file(tmp_path, buffering):
    x, path = zeros(), tmp_path / "log"
    with path.open("wb", buffering) as file:
        step = graphcap.captured(lambda: (bump(x), file.write(x.numpy().tobytes()), file.flush(), path.stat().st_size))
        assert [result[-1] for result in repeat(step, 6)] == [4, 8, 12, 16, 20, 24]
    assert (np.fromfile(path, np.float32).tolist(), graphcap.stats(step).replays) == ([1, 2, 3, 4, 5, 6], 4)


def test_a_binary_file_over_python_keeps_the_python_running():
    class Sink(io.RawIOBase):
        size = 0

        def writable(self):
            return True

        def write(self, data):
            self.size += len(data)
            return len(data)

    def body(s):
        s.own.file.write(b"ab"), s.own.file.flush()
        return s.own.file.raw.size

    same(body, lambda: {"file": io.BufferedWriter(Sink())}, replays=False)


@cases(
    {
        "getcwd": lambda s: (os.getcwd(), os.path.abspath("a"), os.path.realpath("missing"), os.getppid()),
        "stat": lambda s: (stat.S_ISREG(os.stat(__file__).st_mode), os.path.getsize(__file__)),
        "paths": lambda s: (os.path.join("a", f"{s.n}.txt"), (pathlib.Path("a") / "b.c").suffix),
        "resolve": lambda s: pathlib.Path("missing").resolve(),
        "times": lambda s: (os.times().user >= 0, time.process_time() >= 0, len(time.asctime())),
        "dates": lambda s: (datetime.date.today().year > 0, len(datetime.datetime.now().strftime("%H"))),
        "threads": lambda s: (threading.current_thread().name, threading.get_native_id(), sys.getswitchinterval()),
    }
)
def test_questions_to_the_system(body):
    same(body)


def test_the_time_since_an_older_moment():
    def before(s, number):
        s.start = datetime.datetime.now(datetime.UTC) - datetime.timedelta(days=number, hours=1)

    same(lambda s: (datetime.datetime.now(datetime.UTC) - s.start).days, before=before)


def test_the_usage_of_resources():
    resource = pytest.importorskip("resource")
    same(lambda s: (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss > 0, os.getloadavg()[0] >= 0))


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="only Linux has it")
def test_the_cores_that_may_be_used():
    same(lambda s: len(os.sched_getaffinity(0)))


def test_the_environment_is_read_as_it_is_now(monkeypatch):
    def before(s, number):
        monkeypatch.setenv("A_SETTING", "on") if number > 4 else monkeypatch.delenv("A_SETTING", raising=False)

    same(lambda s: (os.getenv("A_SETTING", "off"), "A_SETTING" in os.environ), before=before)


@pytest.mark.parametrize("ask", [os.path.exists, os.path.isfile, pathlib.Path.exists, pathlib.Path.is_file])
def test_a_file_that_comes_and_goes(tmp_path, ask):
    path = tmp_path / "stop"
    same(lambda s: ask(path), before=lambda s, number: path.touch() if number % 3 else path.unlink(missing_ok=True))


def test_a_folder_is_made_again(tmp_path):
    path = tmp_path / "logs"

    def before(s, number):
        assert path.exists() or number == 0
        path.rmdir() if path.exists() else None

    same(lambda s: (os.makedirs(path, exist_ok=True), os.listdir(tmp_path)), before=before)


@pytest.mark.parametrize(
    ("replay", "names"),
    [
        ("compute", "fspath _path_normpath _path_splitroot"),
        ("host", "getcwd getpid stat times urandom _getfullpathname _path_exists _path_isfile _path_isdir"),
        ("refuse", "system startfile putenv chdir read"),
    ],
)
def test_the_names_that_windows_has(replay, names):
    found = {TABLE.search(Callee("function", None, "nt", name))[0].replay for name in names.split()}
    assert found == {replay}


def shuffled(shuffle, items):
    alias = [items]
    shuffle(items)
    shuffle(items)
    return items[0], alias, [item * 2 for item in items]


def drawn_and_edited(s):
    picked = random.sample(range(100), 3)
    picked.append(s.n)
    return picked


@cases(
    {
        "random.seed": lambda s: (random.random(), random.seed(s.n), random.gauss()),
        "a fixed seed": lambda s: (random.seed("text"), random.random()),
        "np.random.seed": lambda s: (np.random.rand(), np.random.seed(s.n), np.random.randn(2)),
        "a new generator": lambda s: (np.random.default_rng(s.n).normal(), np.random.RandomState(s.n).rand()),
        "a new Random": lambda s: random.Random(s.n).uniform(0, 1),
        "choice": lambda s: (random.choice(range(1000)), random.choice("abc"), random.choice([(1, s.n), (2, 0)])),
        "choice of objects": lambda s: random.choice([s.config, Phase.ODD]),
        "choices": lambda s: random.choices(s.config["sizes"], [s.n, 5], k=9),
        "sample of a deque": lambda s: random.sample(collections.deque([0, 1, 2, 3, 4]), 2),
        "sample": drawn_and_edited,
        "shuffle": lambda s: shuffled(random.shuffle, list(range(9))),
        "shuffle of results": lambda s: shuffled(random.shuffle, np.random.rand(5).tolist()),
        "NumPy's shuffle": lambda s: shuffled(np.random.shuffle, [s.n, *range(8)]),
    }
)
def test_draws(body):
    same(body)


@pytest.mark.parametrize("shuffle", [random.shuffle, np.random.shuffle])
def test_an_older_list_is_shuffled_on_each_call(shuffle):
    def make():
        s = SimpleNamespace(x=zeros(), order=list(range(6)))
        return functools.partial(lambda s: (bump(s.x), shuffle(s.order)), s), lambda step, _: step(), s

    twins(make, 12, last=4, bodies=4)


@pytest.mark.parametrize("iterate", [iter, reversed, enumerate])
def test_a_list_may_be_shuffled_while_a_loop_goes_through_it(iterate):
    def body(_):
        items = [1, 2, 3, 4]
        return [(item, random.shuffle(items)) for item in iterate(items)]

    same(body, replays=False)


def test_a_tuple_that_a_pickle_holds_twice_is_loaded_as_one():
    def before(s, number):
        s.own.file.seek(0), s.own.file.truncate()
        pickle.dump([pair := (number, 1), pair if number % 7 == 6 else (number, 2)], s.own.file)

    def body(s):
        first, second = pickle.loads(s.own.file.getvalue())
        return first is second

    same(body, lambda: {"file": io.BytesIO()}, lambda s, number: before(s, min(number, 12)))

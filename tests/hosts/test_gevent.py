"""Real gunicorn workers of the gevent kind, with many requests at once."""

import concurrent.futures
import json
import os
import socket
import subprocess
import sys
import urllib.request

import pytest

from inferroute import Router
from tests.support.gunicorn import PATIENCE, ROOT, no_control_socket
from tests.support.redis import RedisServer, until

pytest.importorskip("gevent")

NAMES = "plain pool limit batch cache async async-batch stream remote canary".split()  # noqa: SIM905
EACH = 6
POST_FORK = """
def post_fork(server, worker):
    from tests.support.gevent_app import router
    router.start()
"""


@pytest.fixture
def store(request, tmp_path):
    if request.param == "sqlite":
        yield f"sqlite:///{tmp_path}/routes.db"
    else:
        with RedisServer(tmp_path) as server:
            yield server.url


@pytest.mark.extras
@pytest.mark.parametrize(
    ("store", "preload", "settings"),
    [
        ("redis", False, {}),
        ("redis", True, {}),
        ("sqlite", True, {"PATCH_FIRST": "1", "START_EARLY": "1"}),
        ("sqlite", True, {"post_fork": "1"}),
    ],
    indirect=["store"],
    ids=["no preload", "preload", "started in a patched master", "started before the patch"],
)
def test_every_kind_of_backend_answers(store, preload, settings, tmp_path):
    (config := tmp_path / "config.py").write_text(POST_FORK if "post_fork" in settings else "")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        command = [sys.executable, "-m", "gunicorn", "tests.support.gevent_app:app", "-k", "gevent"]
        command += ["--bind", f"fd://{listener.fileno()}", "--config", config, "--timeout", "120"]
        command += ["--preload"] * preload + no_control_socket()
        environment = os.environ | settings | {"ROUTES_STORE": store, "ECHO_URL": f"{url}/echo"}
        with (tmp_path / "log").open("w") as log:
            master = subprocess.Popen(
                command, cwd=ROOT, env=environment, pass_fds=[listener.fileno()], stderr=log
            )

    def post(name, value=0):
        with urllib.request.urlopen(f"{url}/{name}", b"[%d]" % value, PATIENCE / 2) as response:
            return json.load(response)

    try:
        requests = [(name, number) for name in NAMES for number in range(EACH)]
        with concurrent.futures.ThreadPoolExecutor(3 * EACH) as pool:
            answers = list(pool.map(lambda request: post(*request), requests))
        assert answers == [[number] for _, number in requests]
        assert post("own-loop", 7) == [7]
        state = post("state")
        assert state["flushed"] and state["largest batch"] > 1
        assert (state["events"], state["compared"] > 0) == (len(requests) + 1, True)

        with Router(store=store) as operator:
            operator.rollback("canary")
        until(lambda: post("state")["weights"] == {"1": 100})
    finally:
        master.terminate()
        try:
            master.wait(PATIENCE)
        finally:
            master.kill()
            print(said := (tmp_path / "log").read_text())
    assert "Traceback" not in said
    assert ("post_worker_init" in said) == ("post_fork" in settings)


YIELDS_IN_MID_WORK = """
from gevent import monkey
monkey.patch_all()
import asyncio, threading, gevent
from inferroute import Router

entered, leave = threading.Event(), threading.Event()

async def model(rows):
    loop = asyncio.get_running_loop()
    entered.set()
    leave.wait()  # As starting a thread does, this lets other greenlets run.
    return asyncio.get_running_loop() is loop

async def host(router):
    loop = asyncio.get_running_loop()
    assert (await router.ainfer("plain", [1])).value == 1
    leave.set()
    assert request.get().value
    assert asyncio.get_running_loop() is loop

with Router() as router:
    router.add("async", model)
    router.add("plain", len)
    request = gevent.spawn(router.infer, "async", 0)
    entered.wait()
    asyncio.run(host(router))
"""


def test_a_hosts_loop_runs_while_the_routers_has_yielded_in_mid_work():
    subprocess.run([sys.executable, "-c", YIELDS_IN_MID_WORK], check=True, timeout=PATIENCE)


INTERRUPTED_SWITCH = """
from gevent import monkey
monkey.patch_all()
import asyncio, contextlib, greenlet
from inferroute import Router

async def model(value):
    await asyncio.sleep(0.001)
    return value

def interrupt(*_):  # As a signal handler may, in any function that traces switches.
    raise InterruptedError

with Router() as router:
    router.add("m", model)
    for value in range(2):
        router.infer("m", 0)
        greenlet.settrace(interrupt)
        with contextlib.suppress(InterruptedError):
            greenlet.greenlet(int).switch()
        assert greenlet.gettrace() is None
        assert router.infer("m", value, timeout=10).value == value
        assert asyncio.run(model(value)) == value
"""


def test_async_models_answer_after_an_exception_in_a_greenlet_switch():
    subprocess.run([sys.executable, "-c", INTERRUPTED_SWITCH], check=True, timeout=PATIENCE)


INTERRUPTED_LEAVING = """
from gevent import monkey
monkey.patch_all()
import asyncio, greenlet
from inferroute import Router

def interrupt(*_):
    raise InterruptedError

async def model(interrupted):
    if interrupted:
        greenlet.settrace(interrupt)
    await asyncio.sleep(0.01)

with Router() as router:
    router.add("m", model)
    for interrupted in (False, True, False):
        router.infer("m", interrupted, timeout=10)
    asyncio.run(model(False))
"""


def test_a_hosts_loop_runs_after_an_exception_in_a_switch_from_the_routers():
    subprocess.run([sys.executable, "-c", INTERRUPTED_LEAVING], check=True, timeout=PATIENCE)

"""The tests of this folder run in one other process, since torch can't forget a device.

Their arguments are pickled, and they see none of pytest's monkeypatches or captures.
"""

import importlib
import os
import tempfile
import warnings
from pathlib import Path

import pytest
import torch

from deepsup import SupervisionWarning
from tests.devices import pretend
from tests.ranks import context


@pytest.fixture(scope="package")
def _worker():
    if not pretend.IS_POSSIBLE:
        pytest.skip("this torch has no devices written in Python")
    with context.Pool(1) as pool:
        pool.apply(_start)  # as an initializer, a failure would restart the worker for ever
        yield pool


@pytest.fixture(autouse=True)
def _apart(request, _worker):
    request.node.worker = _worker


def pytest_pyfunc_call(pyfuncitem):
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    if reason := pyfuncitem.worker.apply(_run, (pyfuncitem.module.__name__, pyfuncitem.originalname, arguments)):
        pytest.skip(reason)
    return True


def _start():
    torch.set_num_threads(1)
    # This has failed assertions show their values. It warns of the plugins that are imported already.
    pytest.Config.fromdictargs({}, ["--noconftest", "-W", "ignore::pytest.PytestAssertRewriteWarning"])
    pretend.install()


def _run(module, test, arguments):
    """The reason, if the test skips."""
    torch.manual_seed(0)
    home = Path.cwd()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("error", SupervisionWarning)
        os.chdir(folder)
        try:
            getattr(importlib.import_module(module), test)(**arguments)
        except pytest.skip.Exception as skip:
            return skip.msg
        except (pytest.fail.Exception, SystemExit) as failure:  # these would end the worker
            raise AssertionError(repr(failure)) from failure
        finally:
            os.chdir(home)
    return None

"""Every command in the manual's ``bash`` blocks, as typed, with only its length and paths overridden.

Length: training gets ``debug=quick`` and one epoch (two on a resume), and the benchmark ``--quick``. Sweeps keep their
jobs. Paths: made-up data lies where the command looks for it, and a checkpoint comes from the last plain training
command above it on its page, or else from ``deepsup-train``. Runs to compare come from the last sweep above.

What stands in for the machine:

- Pretrained weights: timm builds the network that is named, with random weights.
- ``data.download=true``: ``data.url`` is a ``file://`` URL of a made-up archive.
- Several GPUs: two ranks on the CPU, as one node of two or two nodes of one. The counts that are typed must agree.
- A GPU's speed: a 3D ``data.patch_size`` that is typed gets one step on a batch of one, and no test after it.
- ``--device cuda``: nothing. The case is marked ``gpu``.
- ``HOST`` and ports: 127.0.0.1 and a free port, for both of torchrun's nodes and for TensorBoard.
- ``srun``: a mock, which starts two tasks with SLURM's variables.
- ``make`` and ``pip install``, which ``.ci/run`` runs in full: ``make -n`` must have a recipe for the target, and the
  extras must exist. ``python -m venv`` gets ``--without-pip``.
"""

import contextlib
import functools
import http.client
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from tests.cli.commands import ROOT, command, launched, module_of, wait_for
from tests.cli.made_up import write_data, write_inputs
from tests.ranks import free_port

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SCRIPTS = Path(sysconfig.get_path("scripts"))
OFFLINE = {"HF_HUB_OFFLINE": "1"}
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
JOB_ID = "77"
NEEDS = {
    "experiment=hed_bsds500": ["timm", "scipy"],
    "experiment=unet3d": ["nibabel"],
    "hydra/sweeper=optuna": ["hydra_plugins.hydra_optuna_sweeper"],
    "hydra/launcher=submitit": ["hydra_plugins.hydra_submitit_launcher"],
    r"(-|/)export\b(?!.*format=weights)": ["onnx", "onnxscript", "onnxruntime"],
    "tools/benchmark.py": ["monai", "nnunetv2", "opacus", "transformers", "dynamic_network_architectures"],
}


@dataclass(frozen=True)
class Typed:
    words: tuple
    source: "Typed | None" = None  # the training command whose run it opens
    sbatch: tuple = ()
    page: str = field(default="", compare=False)

    def __str__(self):
        return " ".join(self.words)

    @property
    def experiment(self):
        return value_of("experiment", self.words) or (self.source and self.source.experiment)


def value_of(key, words):
    return next((word.partition("=")[2] for word in reversed(words) if word.startswith(f"{key}=")), None)


def split(line):
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    return tuple(lexer)


def read(text, page=""):
    trained, swept = Typed(("deepsup-train",)), None
    for block in re.findall(r"^ *```(?:bash|sh|shell|console)\n(.*?)^ *```", text, re.DOTALL | re.MULTILINE):
        sbatch = split(" ".join(re.findall(r"^#SBATCH (.*)", block, re.MULTILINE)))
        for words in filter(None, map(split, block.replace("\\\n", "").splitlines())):
            line = " ".join(words)
            opens_a_run = re.search(r"\.ckpt\b|--logdir", line) or ("ckpt_path=last" in line and "run_dir=" not in line)
            source = swept if re.search(r"[-/]compare\b", line) else trained if opens_a_run else None
            typed = Typed(words, source, sbatch, page)
            swept = typed if "--multirun" in words else swept
            is_plain = not re.search(r" -|ckpt_path=|init_from=|trainer=", line)
            if is_plain and re.match(r"deepsup-train|python tools/train\.py", line):
                trained = typed
            yield typed


COMMANDS = list(dict.fromkeys(typed for page in PAGES for typed in read(page.read_text("utf-8"), page.name)))


def lay_out(folder, typed, run):
    """Put what the command reads where it looks for it."""
    if typed.source:
        shutil.copytree(run(typed.source) / "runs", folder / "runs")
    for key in ("ckpt_path", "init_from"):
        path = value_of(key, typed.words) or ""
        if dated := re.match(r"runs/\w+/\d{4}-[\d_-]+", path):
            next((folder / dated[0]).parent.iterdir()).rename(folder / dated[0])
        elif re.fullmatch(r"(path/to/)?\w+\.ckpt", path):
            (checkpoint,) = folder.glob(f"runs/**/{Path(path).name}")
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(checkpoint, folder / path)
    for key in ("data.root", "data.val_root", "data.test_root"):
        if (path := value_of(key, typed.words) or "").startswith("path/to/"):
            write_data(typed.experiment, folder / path)
    if path := value_of("input", typed.words):
        write_inputs(typed.experiment, folder / path)
    if "--config-dir conf" in str(typed):
        shutil.copytree(ROOT / "examples/own_project", folder, dirs_exist_ok=True)
    elif "examples/" in str(typed):
        shutil.copytree(ROOT / "examples", folder / "examples")


def shorter(words):
    """Of two overrides of one key, Hydra takes the later."""
    epochs = 2 if value_of("ckpt_path", words) else 1
    more = ["debug=quick", f"trainer.max_epochs={epochs}", "trainer.check_val_every_n_epoch=1"]
    if (value_of("data.patch_size", words) or "").count(",") == 2:
        more += ["data.batch_size=1", "trainer.limit_train_batches=1", "trainer.limit_val_batches=1", "test=false"]
    return more


_PRETRAINED = {"experiment=hed_bsds500", "model=hed_resnet18", "experiment=smp_unet"}


def random_weights():
    import timm

    create = timm.create_model
    timm.create_model = lambda name, **options: create(name, **options | {"pretrained": False})


def check(code, output):
    """torchrun's agents race to leave once their workers are done, and the loser logs a harmless traceback."""
    ours = re.sub(r".*torch/distributed/elastic/agent/\S+\] .*", "", output)
    assert (code, "Traceback" in ours) == (0, False), output


def together(folder, *jobs):
    """Each job is the interpreter's arguments, and its variables."""
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(launched(folder, *words, **OFFLINE | variables)) for words, variables in jobs]
        wait_for(lambda: None not in (codes := [process.poll() for process in processes]) or any(codes), timeout=240)
        check(any(process.poll() for process in processes), "".join(process.output() for process in processes))


def program(words):
    """The name of one of deepsup's commands, its script, and its arguments."""
    match words:
        case ["python", tool, *arguments] if re.fullmatch(r"tools/\w+\.py", tool):
            name, script = Path(tool).stem, ROOT / tool
        case [installed, *arguments] if installed.startswith("deepsup-"):
            name, script = installed.removeprefix("deepsup-"), SCRIPTS / installed
        case _:
            pytest.fail(f"This test can't run `{' '.join(words)}`. Teach it to.")
    assert runpy.run_path(str(script))["main"].__module__ == module_of(name)
    return name, script, arguments + (shorter(arguments) if name == "train" else [])


def deepsup(folder, words):
    name, script, arguments = program(words)
    if "data.download=true" in words:
        archive = shutil.make_archive(folder / "served", "gztar", write_data("hed_bsds500", folder / "served"))
        arguments += [f"+data.url={Path(archive).as_uri()}"]
    if value_of("trainer", words):
        arguments += ["trainer.accelerator=cpu", "trainer.devices=2"]
    if value_of("trainer.devices", arguments) or value_of("hydra/launcher", words):
        together(folder, ([script, *arguments], NO_GPU))
    else:
        prepare = random_weights if _PRETRAINED & set(words) else None
        result = command(folder, name, *arguments, prepare=prepare)
        check(result.code, result.out + result.err)


def on_two_nodes(words, nodes, ranks):
    assert (value_of("trainer.num_nodes", words), value_of("trainer.devices", words)) == (nodes, ranks)
    _, script, arguments = program(words)
    return [script, *arguments, "trainer.accelerator=cpu", "trainer.num_nodes=2", "trainer.devices=1"]


def torchrun(folder, words):
    options = [word for word in words if word.startswith("--")]
    counts = value_of("--nnodes", options), value_of("--nproc-per-node", options)
    script = on_two_nodes(["python", *words[len(options) :]], *counts)
    options += ["--nnodes=2", "--nproc-per-node=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    nodes = [[SCRIPTS / "torchrun", *options, f"--node-rank={node}", *script] for node in (0, 1)]
    together(folder, *((node, NO_GPU) for node in nodes))


def srun(folder, words, sbatch):
    words = [word.replace("$SLURM_JOB_ID", JOB_ID) for word in words]
    script = on_two_nodes(words, value_of("--nodes", sbatch), value_of("--ntasks-per-node", sbatch))
    job = {"SLURM_JOB_ID": JOB_ID, "SLURM_NNODES": "2", "SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "1"}
    job |= {"SLURM_LOCALID": "0", "SLURM_NODELIST": "127.0.0.1", "MASTER_PORT": str(free_port())} | NO_GPU
    together(folder, *((script, job | {"SLURM_PROCID": task, "SLURM_NODEID": task}) for task in "01"))


def tensorboard(folder, arguments):
    port = free_port()

    def lists_a_run():
        assert process.poll() is None, process.output()
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
        with contextlib.suppress(ConnectionRefusedError), contextlib.closing(connection):
            connection.request("GET", "/data/runs")
            return json.load(connection.getresponse())

    with launched(folder, SCRIPTS / "tensorboard", *arguments, "--host=127.0.0.1", f"--port={port}") as process:
        wait_for(lists_a_run, timeout=60)
        process.terminate()
        check(process.wait(60), process.output())


def shell(folder, *words):
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True, env=os.environ | {"LC_ALL": "C"})
    check(done.returncode, done.stdout + done.stderr)
    return done.stdout


def pip_install(target):
    table = (ROOT / "pyproject.toml").read_text().partition("[project.optional-dependencies]")[2].partition("\n[")[0]
    found = re.fullmatch(r"\.(?:\[(.+)\])?", target)
    assert found, f"{target} is not this project"
    assert set(found[1].split(",") if found[1] else ()) <= set(re.findall(r"^([\w-]+) =", table, re.MULTILINE))


def execute(folder, words, sbatch=()):
    if "&&" in words:
        execute(folder, words[: words.index("&&")], sbatch)
        return execute(folder, words[words.index("&&") + 1 :], sbatch)
    if any(re.fullmatch(r"[();<>|&]+", word) for word in words):
        pytest.fail(f"This test can't run the shell's operators in `{' '.join(words)}`. Teach it to.")
    match words:
        case ["make", *arguments]:
            assert not re.search("Nothing to be done|is up to date", shell(ROOT, "make", "-n", *arguments))
        case ["python", "-m", "venv", *_]:
            together(folder, ([*words[1:], "--without-pip"], {}))
        case [".", _]:
            shell(folder, "bash", "-c", shlex.join(words))
        case ["pip", "install", target] | ["pip", "install", "-e", target]:
            pip_install(target)
        case ["tensorboard", *arguments]:
            tensorboard(folder, arguments)
        case ["torchrun", *arguments]:
            torchrun(folder, arguments)
        case ["srun", *arguments]:
            srun(folder, arguments, sbatch)
        case ["python", "tools/benchmark.py", *arguments]:
            together(folder, ([ROOT / words[1], *arguments, "--quick"], {}))
        case _:
            deepsup(folder, words)
    return None


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    @functools.cache
    def run(typed):
        """The folder that the command ran in. Later commands copy their checkpoints from it."""
        for pattern, modules in NEEDS.items():
            if re.search(pattern, str(typed)):
                for module in modules:
                    pytest.importorskip(module)
        folder = tmp_path_factory.mktemp("manual")
        lay_out(folder, typed, run)
        execute(folder, typed.words, typed.sbatch)
        return folder

    return run


def case(typed):
    marks = [pytest.mark.gpu] if re.search(r"device[ =]cuda", str(typed)) else []
    marks += [] if typed.page == "tutorial.md" and typed.words[0].startswith("deepsup-") else [pytest.mark.slow]
    return pytest.param(typed, id=f"{typed.page}: {typed}", marks=marks)


@pytest.mark.parametrize("typed", [case(typed) for typed in COMMANDS])
def test_the_command_runs(run, typed):
    run(typed)


def test_commands_are_read_as_a_shell_reads_them():
    text = "```bash\n# it's a remark\na 'b=[1, 2]' \\\n    c=*  # it's d\n```\n```text\ne\n```\n```bash\nf && g\n```"
    assert [typed.words for typed in read(text)] == [("a", "b=[1, 2]", "c=*"), ("f", "&&", "g")]
    assert {"README.md", "training.md"} <= {typed.page for typed in COMMANDS}


@pytest.mark.parametrize(
    "line",
    ["ls", "deepsup-train | cat", "deepsup-train trainer.max_epoch=1", "make docs", "make tset", "pip install .[all]"],
)
def test_a_command_that_is_wrong_or_of_a_new_kind_fails(tmp_path, line):
    with pytest.raises((AssertionError, pytest.fail.Exception)):
        execute(tmp_path, split(line))

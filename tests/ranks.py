"""What the processes of test_team.py run: a model file, and a user's script under torchrun."""

import os
import runpy
import signal
import sys
import time
from pathlib import Path

from models import linear_model, rows_for
from torch import distributed

import brinkline as bl
from brinkline.evaluation.preparing import setting
from brinkline.evaluation.running import journal, solving

MODEL = linear_model()
DATA = rows_for(MODEL, rows=40)
PART_ROWS = (10, 10)
CALLS = {
    "evaluate": lambda **options: bl.evaluate(MODEL, DATA, eps=0.04, **options),
    "wider": lambda **options: bl.evaluate(MODEL, DATA, eps=0.08, prove=False, **options),
    "attack": lambda **options: bl.attack(MODEL, DATA, "square", eps=0.1, queries=40, **options),
    "photos": lambda **options: bl.attack(linear_model(12), "photos", "pgd", eps=0.3, **options),
    "distance": lambda **options: bl.distance(MODEL, DATA, effort="quick", **options),
    "certify": lambda **options: bl.certify(MODEL, DATA, eps=0.04, **options),
}
_SOLVE_PART = solving._solve_part


def work_in_turn(call):
    """Each process waits in its first part until the other has finished one."""

    def in_turn(*arguments):
        part = _SOLVE_PART(*arguments)
        Path(f"worked-{call}-{os.getpid()}").touch()
        while len(list(Path().glob(f"worked-{call}-*"))) < 2:
            time.sleep(0.01)
        return part

    setting._PART_ROWS, solving._solve_part = PART_ROWS, in_turn


def build():
    work_in_turn("command")
    return MODEL


def killed_halfway():
    add = journal.Journal.add

    def then_killed(self, index, part):
        add(self, index, part)
        if len(self.finished_parts()) == 2:
            os.kill(os.getpid(), signal.SIGKILL)

    journal.Journal.add = then_killed
    return build()


def script():
    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    bl.evaluate(MODEL, DATA, eps=0.04, limit=5 + rank).save(f"alone-{rank}")
    for name, options in {"folder": {"out": __file__}, "worker": {"seed": rank}}.items():
        try:
            CALLS["wider"](devices="torchrun", **options)
        except bl.InputError as error:
            Path(f"{name}-{rank}.txt").write_text(str(error))
    for name, call in CALLS.items():
        work_in_turn(name)
        call(devices="torchrun").save(f"{name}-{rank}")
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    script()
    solving._solve_part = _SOLVE_PART
    del sys.argv[1:3]  # -m brinkline
    runpy.run_module("brinkline", run_name="__main__")

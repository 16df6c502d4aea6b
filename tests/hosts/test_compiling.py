"""Processes whose programs differ, if only in metadata, hang at their first collective with JAX 0.12."""

from pathlib import Path

import pytest

import tiny

pytestmark = pytest.mark.slow

SCRIPT = """
import pathlib, sys
import jax

sys.path.insert(0, sys.argv[1])
import tiny

def write_program(run):
    mesh = run.context.mesh
    spread = jax.NamedSharding(mesh, jax.P(mesh.axis_names))
    total = jax.jit(jax.named_scope("total")(lambda x: x.sum()))
    program = total.lower(jax.ShapeDtypeStruct((2,), "float32", sharding=spread)).compile()
    pathlib.Path(f"{run.context.hosts.index}.hlo").write_text(program.as_text())

tiny.train(train={"steps": 1}, hooks={"write": tiny.hook(on_step_end=write_program)})
assert jax.config.jax_traceback_in_locations_limit == 10
"""


def test_all_processes_get_one_program_wherever_their_code_lies(job):
    for name in ("here.py", "there.py"):
        Path(name).write_text(SCRIPT)
    tests = Path(tiny.__file__).parent
    running = job(["here.py", tests], ["there.py", tests], JAX_TRACEBACK_IN_LOCATIONS_LIMIT="10").start()
    assert running.wait() == [0, 0], running.said
    one, other = (Path(f"{index}.hlo").read_text() for index in (0, 1))
    assert one == other and "all-reduce" in one and "total/reduce_sum" in one

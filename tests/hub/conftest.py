import shutil

import jax
import pytest

import easylaunch
import tiny


@pytest.fixture(scope="session")
def _made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    (folder / "text.txt").write_text("alpha beta gamma " * 50)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        first = jax.devices()[:1]
        patch.setattr(jax, "devices", lambda *_: first)
        easylaunch.export(tiny.train("first").run_dir, "base")
    return folder


@pytest.fixture
def made(_made, tmp_path):
    """`first` is a tiny finished run, and `base` its export."""
    for name in ("first", "base"):
        shutil.copytree(_made / name, tmp_path / name)
